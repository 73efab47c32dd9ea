# Make the kit the version that runs, with no root. The watchdog of another one sees `version`
# change, on whichever machine it is. Given: kit (a name in `root`), control (the script's text).
umask 077
draft=$(mktemp -d "$root/draft-XXXXXX") || exit
trap 'rm -rf "$draft" "${root:?}/$kit"' EXIT
code=code-$(sha256sum <"$root/$kit" | cut -c -12)
# Its files are read, since a power cut or a purge may have emptied some.
unpacked=$(cd "$root/$code" 2>/dev/null && tar -tzf "../$kit" | tr '\n' '\0' | xargs -0 cat 2>&1 | cksum)
if [ "$unpacked" != "$(tar -xzOf "$root/$kit" | cksum)" ]; then
    mkdir "$draft/code" && tar -xzmf "$root/$kit" -C "$draft/code" || exit
    echo "${draft##*/}" >"$draft/code/.unpacked" # part of the version, so that a repair restarts it
    # Moved aside, since a supervisor that writes its bytecode there would make `rm` fail.
    [ ! -e "$root/$code" ] || mv "$root/$code" "$draft/damaged" || exit
    mv "$draft/code" "$root/$code" || exit
fi
# In braces, so that it is read whole before it is replaced or removes itself.
printf '{ export HOME=%q PATH=%q\ncode=%s %s\n%s\n}\n' "$HOME" "$PATH" "$code" "$(cat "$root/settings")" \
    "$control" >"$draft/service" &&
    cat "$draft/service" "$root/$code/.unpacked" | sha256sum | cut -c -32 >"$draft/version" &&
    sync "$draft/service" "$draft/version" &&
    rm -f "$root/removed" && mv "$draft/service" "$draft/version" "$root/" || exit
"$BASH" "$root/service" start || exit
. "$root/settings"
for old in "$root"/{code,venv}-*; do
    [ "$old" = "$root/$code" ] || [ "$old" = "$root/$venv" ] || rm -rf "$old"
done
exit 0
