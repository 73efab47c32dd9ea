# Make the kit the version that runs, with no root. The watchdog of another one sees `version`
# change, on whichever machine it is. Given: kit (a name in `root`), control (the script's text).
umask 077
draft=$(mktemp -d "$root/draft-XXXXXX") || exit
trap 'rm -rf "$draft" "${root:?}/$kit"' EXIT
code=code-$(sha256sum <"$root/$kit" | cut -c -12)
if [ ! -d "$root/$code" ]; then
    mkdir "$draft/code" && tar -xzmf "$root/$kit" -C "$draft/code" && mv "$draft/code" "$root/$code" || exit
fi
# In braces, so that it is read whole before it is replaced or removes itself.
printf '{ export HOME=%q PATH=%q\ncode=%s %s\n%s\n}\n' "$HOME" "$PATH" "$code" "$(cat "$root/settings")" \
    "$control" >"$draft/service" &&
    sha256sum <"$draft/service" | cut -c -32 >"$draft/version" &&
    sync "$draft/service" "$draft/version" &&
    rm -f "$root/removed" && mv "$draft/service" "$draft/version" "$root/" || exit
"$BASH" "$root/service" start || exit
. "$root/settings"
for old in "$root"/{code,venv}-*; do
    [ "$old" = "$root/$code" ] || [ "$old" = "$root/$venv" ] || rm -rf "$old"
done
exit 0
