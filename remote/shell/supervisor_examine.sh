# What `doctor` asks of a master. It leaves no file. After supervisor_find_python.sh.
if [ -s "$root/version" ]; then
    read_holder || holder=$host
    method=$(registered "$holder")
    say installed
fi
if [ -z "${method-}" ]; then
    holder=$host
    choose_autostart may_linger
    [ $method != systemd ] || lingers || say our-lingering
elif [ "$holder" = "$host" ]; then # what was set up may have been undone since
    case $method in
    systemd) lingers && quietly systemctl --user is-enabled "$unit" || say undone ;;
    *cron)
        cron_runs && method=cron || method=stopped-cron
        has_crontab && [[ $table == *"/services/$label/service' "* ]] || say undone
        ;;
    none) has_crontab ;;
    esac
fi
# PAM can refuse a user's jobs, though `crontab` took them.
if [ "$method" = cron ] && [ -n "$(find "$root/hosts/$holder" -mmin +3 2>/dev/null)" ]; then
    [ -n "$(find "$root/cron-ran" -mmin -3 2>/dev/null)" ] || say cron-is-silent
fi
say host "$holder"
say method "$method"
say no-cron "${cron_said-}"
! logout_kills || say logout-kills

find_python && [ ! -s "$root/version" ] || exit 0
draft=$(mktemp -d) || exit
trap 'rm -rf "$draft"' EXIT
make_venv "$draft/venv"
find_pip "$draft/venv/bin/python" "$draft" "$draft" || { say no-pip; exit 0; }
said=$(run_pip "$draft/venv" download --no-deps --dest "$draft" msgspec 2>&1) || say pip-failed "$said"
