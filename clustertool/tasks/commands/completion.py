"""Shell completion. The scripts ask the program, so a fabfile's own tasks are completed too.

Fabric's own scripts print a traceback inside an open quote, and offer no files in fish.
"""

from __future__ import annotations

import os

from clustertool.errors import InputError, suggest
from clustertool.tasks.decorator import command
from clustertool.tasks.invocation import Invocation

# Given the words before the cursor, `--complete` prints the tasks, or after `--` the last task's
# flags, or nothing where a flag's value is due. Files are offered then.
_SCRIPTS = {
    "bash": """\
_clustertool() {
    local before=${COMP_LINE:0:COMP_POINT} found=
    before=${before%"$2"}
    [[ $2 == -* ]] && before+=" --"
    [[ $before == *= ]] || found=$("${1/#\\~/$HOME}" --complete -- "${before#*"$1"}" 2>/dev/null)
    COMPREPLY=($(compgen -W "$found" -- "$2"))
}
complete -F _clustertool -o default clustertool fab""",
    "zsh": """\
_clustertool() {
    local before=${(j: :)words[2,CURRENT-1]}
    local -a found
    compset -P '--*=' && { _files; return }
    [[ $PREFIX == -* ]] && before+=" --"
    found=(${(f)"$(${~words[1]} --complete -- "$before" 2>/dev/null)"})
    compadd -a found || _files
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
compdef _clustertool clustertool fab""",
    "fish": """\
function __clustertool
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l before (string escape -- $words[2..])
    string match -q -- '-*' "$word"; and set -a before --
    set -l found
    string match -q -- '--*=*' "$word"; or set found ($words[1] --complete -- "$before" 2>/dev/null)
    if set -q found[1]
        printf '%s\\n' $found
    else
        __fish_complete_path "$word"
    end
end
complete -c clustertool -c fab -f -a '(__clustertool)'""",
}


@command(shell="bash, zsh or fish. Default: that of $SHELL.", cluster="Not used.")
def completion(run: Invocation, shell: str | None = None) -> bool:
    """Print the script that makes Tab complete `fab` and `clustertool`.

    Add it to ~/.bashrc, ~/.zshrc or ~/.config/fish/config.fish, and open a new shell.
    """
    name = os.path.basename(os.environ.get("SHELL", "")) if shell is None else shell
    if name not in _SCRIPTS:
        raise InputError(f"--shell: there is no completion for `{name}`. {suggest(name, _SCRIPTS)}")
    print(_SCRIPTS[name])
    return True
