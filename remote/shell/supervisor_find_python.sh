# Find a Python for the supervisor, and the pip and the settings that the user has on this host.
# After supervisor_autostart.sh. Given: named (`python` in the cluster file), activate, workdir,
# and extra (an array: the cluster file's `env`).
exec </dev/null

# Sets `variables` to the environment after the command, which must print `$list_variables`.
list_variables='/usr/bin/env printf "\000clustertool\000"; /usr/bin/env -0'
read_variables() {
    local entry found= all=()
    while IFS= read -r -t 60 -d '' entry; do
        [ "$entry" != clustertool-end ] || break # a start-up file may leave a job that holds the pipe
        if [ -n "$found" ]; then all+=("$entry"); elif [ "$entry" = clustertool ]; then found=1; fi
    done < <("$@" 2>/dev/null; printf '\0clustertool-end\0')
    [ ${#all[@]} = 0 ] || variables=("${all[@]}")
}

# Not by `env`, whose words anyone can read.
with_variables() (
    for _entry in "${variables[@]}"; do
        [[ $_entry != [A-Z]*=* && $_entry != *_proxy=* ]] || export "$_entry" 2>/dev/null
    done
    "$@"
)

login_shell() { echo "$list_variables" | within 60 "${SHELL:-bash}" -l; }
activated_shell() {
    cd "$workdir" 2>/dev/null || cd
    printf '{ %s\n} </dev/null >&2\n%s\n' "$activate" "$list_variables" | within 60 bash -l
}

# Sets `python`, `python_version` and `libraries`.
try_python() {
    local said
    said=$(with_variables within 60 "$1" -IS -c '# clustertool
import os, sys
version = "%d.%d" % sys.version_info[:2]
if sys.version_info < (3, 10):
    sys.exit("Python " + version)
for name in ("sqlite3", "ssl", "venv"):
    try:
        __import__(name)
    except ImportError:
        sys.exit("Python %s without %s" % (version, name))
print(version, os.path.realpath(sys.executable), os.environ.get("LD_LIBRARY_PATH", ""), ".", sep="\n")
' 2>&1) || {
        [[ $said != Python* || $unsuitable == *"$said"* ]] || unsuitable+=${unsuitable:+, }$said
        return 1
    }
    { read -r python_version; IFS= read -r python; IFS= read -r libraries; } < <(tail -n 4 <<<"$said")
}

try_each() {
    local stage name
    for stage in plain login activated; do
        eval "variables=(\"\${$stage[@]}\")"
        for name; do with_variables command -v "$name" >/dev/null && try_python "$name" && return; done
    done
    return 1
}

# The system's comes before a project's, which the user may well delete. Leaves `variables` as pip
# is to have them.
find_python() {
    local plain=(SHLVL=1) login activated
    unsuitable= variables=("${plain[@]}")
    read_variables login_shell
    login=("${variables[@]}")
    variables+=("${extra[@]}")
    [ -z "$activate" ] || read_variables with_variables activated_shell
    activated=("${variables[@]}")
    { [ -n "$named" ] && try_each "$named"; } ||
        try_each python3 /usr/bin/python3 python3.{15..10} python ||
        try_each {"$HOME",/opt,/usr/local}/{{mini,ana,}conda,miniforge,mambaforge,micromamba}{3,}/{,envs/*/}bin/python3 \
            "$HOME"/{.conda/envs,.pyenv/versions,.local/share/uv/python}/*/bin/python3 ||
        { say no-python "$unsuitable"; return 1; }
    variables=("${activated[@]}" "LD_LIBRARY_PATH=$libraries")
    say python "$python_version at $python"
}

# Sets `pip` to one that runs with the Python $1: the host's, or else one in the folder $3.
# It is linked into the folder $2, so that it does not take its neighbours for installed.
find_pip() {
    local found
    while IFS= read -r found; do
        pip=$found/pip
        [ ! -d "$found" ] || { ln -sfn "$found" "$2/pip" && pip=$2/pip; }
        with_variables within 60 "$1" -IB "$pip" --version >/dev/null 2>&1 && return
    done < <(with_variables "$python" -EB -c '# clustertool
import sys
sys.path[:] = filter(None, sys.path)
import glob, importlib.util, os
spec = importlib.util.find_spec("pip")
if spec and spec.origin:
    print(os.path.dirname(spec.origin))
bundled = os.path.join(os.path.dirname(os.__file__), "ensurepip", "_bundled")
for folder in (bundled, "/usr/share/python-wheels", sys.argv[1]):
    for wheel in glob.glob(os.path.join(glob.escape(folder), "pip*.whl")):
        print(wheel)' "$3")
    return 1
}

# Makes an empty environment in $1. That takes no ensurepip, which Debian packages apart.
make_venv() {
    local own=${python%/*/*}/pip.conf
    with_variables "$python" -IB -m venv --without-pip "$1" || exit
    [ ! -r "$own" ] || cp "$own" "$1/"
}

# $1 is the environment. With no index to be reached, pip would try for minutes.
run_pip() {
    local variables=(PIP_RETRIES=1 "${variables[@]}" PIP_USER=0)
    with_variables "$1/bin/python" -IB "$pip" "${@:2}" --quiet --no-input --no-cache-dir \
        --disable-pip-version-check --only-binary :all:
}
