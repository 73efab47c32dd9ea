# Start and remove a supervisor that has no root. With supervisor_autostart.sh before it, this is
# also the file `service`, which cron and systemd run. It is to run while `version` exists.
# Given: state, expiry_s, delete_local_secrets; in `service` also venv, code and environment (an array).
umask 077
exec </dev/null

# Listing a folder makes an NFS client forget what it knew of the names in it.
read_fresh() { ls "${1%/*}" >/dev/null 2>&1 && cat "$1" 2>/dev/null; }

# Only a listing tells. A home that cannot be read just now must not cost us the crontab lines.
is_removed() {
    local names
    names=$(ls "$root" 2>/dev/null) && [[ $names == *service* && $'\n'$names$'\n' != *$'\nversion\n'* ]]
}

# In one environment, whoever starts it.
exec_watchdog() {
    local name
    cd "$root/$code" || exit
    for name in $(compgen -e); do export -n "$name"; done
    export "${environment[@]}"
    exec "$root/$venv/bin/python" -s -m clustertool.daemons.watchdog "$1" "$root" "$state" "$host"
}

# Sets `holder`, the host that is to run it, and `watchdog`: its pid there, or 0 if it has none yet.
claim() {
    local said
    said=$(exec_watchdog claim) && read -r holder watchdog <<<"$said"
}

log_output() { mkdir -p "$state" && trim_log && exec >>"$state/supervisor.log" 2>&1; }

# In place, since it is open. What fails at each start would else fill the home.
trim_log() {
    local log=$state/supervisor.log
    [ -z "$(find "$log" -size +4096k 2>/dev/null)" ] || { tail -c 4194304 "$log" >"$log.1"; : >"$log"; }
    return 0
}

# $1 is the module. Only ours has the state folder among its words.
pids_of() {
    local file word words
    for file in $(grep -lsaF "clustertool.daemons.$1" /proc/[0-9]*/cmdline); do
        words=()
        while IFS= read -r -d '' word; do words+=("$word"); done 2>/dev/null <"$file"
        [ -O "$file" ] && [ "${words[3]-}" = "clustertool.daemons.$1" ] || continue
        if [ "${words[4]-}" = "$state" ] || [ "${words[4]-} ${words[6]-}" = "run $state" ]; then
            echo "${file//[^0-9]/}"
        fi
    done
}

start() {
    local give_up before=$(registered)
    claim || fail "It cannot start. To install it again: fab launch"
    if [ "$holder" = "$host" ]; then
        register
        # Or it would stay in the care of what started it before.
        if [ $watchdog != 0 ] && [ $method != "${before:-$method}" ]; then stop_processes && claim; fi
        if [ $method = cron ] && logout_kills; then # what we start would end with this login
            give_up=$((SECONDS + 70))
            while [ $watchdog = 0 ] && [ $SECONDS -lt $give_up ]; do sleep 2 && claim; done
        fi
        [ $watchdog != 0 ] ||
            { [ $method = systemd ] && quietly systemctl --user restart "$unit"; } ||
            (log_output && exec_watchdog detach)
    fi
    give_up=$((SECONDS + 60))
    until [ "$(read_fresh "$root/running")" = "$(read_fresh "$root/version")" ]; do
        [ $SECONDS -lt $give_up ] ||
            fail "It does not start on $holder:"$'\n'"$(tail -n 8 "$state/supervisor.log")"
        sleep 0.1
    done
    say host "$holder"
    say method "$(registered "$holder")"
    say no-cron "${cron_said-}"
    [ ! -e "$our_lingering" ] || say our-lingering
    ! logout_kills || say logout-kills
}

# In the foreground: where cron's jobs are logins, their end would be the supervisor's too.
start_by_itself() {
    exec >/dev/null 2>&1 # or cron sends mail every minute while the log cannot be opened
    ! is_removed || { leave; exit; }
    log_output
    [ "$1" != cron ] || touch "$root/cron-ran"
    if ! claim; then # as on a full disk. Only cron tries again by itself, and at a decent pace.
        [ "$1" != cron ] && sleep 10 && exec "$BASH" "$root/service" "$1"
        exit 1
    fi
    [ "$holder" = "$host" ] || { leave; exit; }
    [ $watchdog != 0 ] || exec_watchdog run
}

# This machine no longer runs it. The last to learn of a removal deletes what was kept for it.
leave() {
    if is_removed; then delete_local_secrets; unregister ""
    elif read_holder && [ "$holder" != "$host" ]; then delete_local_secrets; unregister " $host"
    fi
    undo_lingering
    [ ! -e "$root/removed" ] || ! rmdir "$root/hosts" 2>/dev/null || exec rm -rf "$root"
}

stop_processes() {
    local signal pids give_up
    for signal in TERM KILL; do
        give_up=$((SECONDS + 10))
        while pids=$(pids_of watchdog; pids_of node_supervisor); [ -n "$pids" ]; do
            [ $SECONDS -lt $give_up ] || continue 2
            kill -$signal $pids 2>/dev/null
            kill -CONT $pids 2>/dev/null
            sleep 0.1
        done
        return
    done
    fail "process ${pids//$'\n'/, } on $host will not stop"
}

# The watchdog on another machine sees that `version` has gone. If it is silent for as long as a
# lease lasts, its supervisor has ended.
wait_for_holder() {
    local age began=$SECONDS
    read_holder && [ "$holder" != "$host" ] || return 0
    while [ -n "$(read_fresh "$root/hosts/$holder")" ]; do
        read_holder && touch "$root/claims" && cat "$claim" >/dev/null 2>&1 &&
            age=$(($(stat -c %Y "$root/claims") - $(stat -c %Y "$claim"))) || age=$expiry_s
        [ $age -lt $expiry_s ] || [ $((SECONDS - began)) -lt 5 ] || return 0
        [ $((SECONDS - began)) -lt $((expiry_s + 30)) ] || fail "it still runs on $holder"
        sleep 0.2
    done
}

remove() {
    local other
    rm -f "$root/version" || exit
    [ ! -e "$units/$unit" ] || quietly systemctl --user stop "$unit"
    stop_processes
    wait_for_holder
    rm -rf "$state/socket" "$state/mail" "$root"/{code,venv,draft}-* "$root/wheels"
    unregister ""
    for other in $(ls "$root/hosts" 2>/dev/null); do
        remove_unit "$other"
        [ ! -e "$services/.lingering-$other" ] || say "lingering-left-on $other"
        if [[ $(registered "$other") == *cron ]]; then say "cron-left-on $other"
        else rm -f "$root/hosts/$other"
        fi
    done
    # The script stays for a machine that is down, whose crontab lines then remove themselves.
    if [ -n "$(ls "$root/hosts" 2>/dev/null)" ]; then : >"$root/removed"; else rm -rf "$root"; fi
    undo_lingering
    if [ -z "$(ls "$services" 2>/dev/null)" ]; then
        rm -f "$services/.crontab-lock"
        rmdir "$services" 2>/dev/null
    fi
    return 0
}

case $1 in
start) start ;;
cron | systemd) start_by_itself "$1" ;;
run) log_output && exec_watchdog run ;;
revive) [ "$(registered)" = systemd ] || start_by_itself revive ;;
trim-log) trim_log ;;
leave) leave ;;
remove) remove ;;
esac
exit
