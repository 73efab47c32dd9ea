# Who this host is and where it can be found, for the master's routes. Each answer is one line.
# Given: machine, login_shell (a pid), wants_host_keys, wants_login.
say() { printf '%s\t%s\n' "$1" "$(printf %s "$2" | tr '\n' ' ')"; }
addresses() {
    local PATH=$PATH:/usr/sbin:/sbin
    ip -o address show up scope global "$@" 2>/dev/null | awk '{ sub("/.*", "", $4); print $4 }' | grep .
}

say user "$(id -un 2>/dev/null)"
say machine "$machine"
say connection "${SSH_CONNECTION-}"
say addresses "$(addresses || hostname -I 2>/dev/null || ifconfig 2>/dev/null | awk '$1 == "inet" { print $2 }')"
say temporary "$(addresses temporary | grep :)"

if [ "$wants_host_keys" = 1 ]; then
    set -- ${SSH_CONNECTION-}
    say host-keys "$(
        ssh-keyscan -p "${4-}" "${3-}" 2>/dev/null | awk '!/^#/ { print $2, $3 }' | grep . ||
            awk '{ print $1, $2 }' /etc/ssh/ssh_host_*_key.pub 2>/dev/null
    )"
fi

if [ "$wants_login" = 1 ]; then
    say environment "$(
        {
            cat "/proc/$login_shell/environ" 2>/dev/null ||
                for name in HOME USER LOGNAME SHELL PATH TMPDIR SSH_CLIENT SSH_CONNECTION; do
                    [ -z "${!name-}" ] || printf '%s=%s\0' "$name" "${!name}"
                done
        } | base64
    )"
    say umask "$(umask)"
    say limits "$(for flag in c l n s u; do ulimit -S -$flag; done)"
fi
