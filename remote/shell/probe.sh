# On the master: log in to nodes, many at a time, and print one line for each.
# Given: report (a command), mark (how its output begins), connect_s, login_s.
command -v ssh >/dev/null || { echo "it has no \`ssh\`. Install OpenSSH's client there" >&2; exit 1; }
unset SSH_AUTH_SOCK
within() { if command -v timeout >/dev/null; then timeout "$@"; else "${@:2}"; fi; }

# The report is also the input, since the cluster's key is forced to run a shell that reads it.
log_in() {
    local said
    said=$(printf '%s\n' "$report" | LC_ALL=C within "$login_s" ssh -T -o BatchMode=yes \
        -o ConnectTimeout="$connect_s" -o GlobalKnownHostsFile=/dev/null -o UpdateHostKeys=no \
        -o PreferredAuthentications=publickey -o LogLevel=ERROR "${@:2}" "$report" 2>&1)
    said=$(printf '%s\n' "$said" | grep -a "^$mark " || printf '%s\n' "$said" | tail -n 1)
    printf '%s\t%.400s\n' "$1" "$said"
}

start() {
    log_in "$@" &
    [ $(($1 % 64)) != 63 ] || wait
}
