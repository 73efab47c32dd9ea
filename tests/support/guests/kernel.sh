# Run a guest's kernel with these arguments, until it powers off.
set -eu
# Its memory is a file that it must be able to execute.
mount -t tmpfs tmpfs /dev/shm
# Its console must be a pipe, and it signals its whole process group when it ends.
# It takes turns with its processes at every system call, which costs far less on one core.
TMPDIR=/dev/shm setsid -w taskset -c "$CORE" \
    linux.uml uml_dir=/dev/shm con=null ssl=null con0=null,fd:1 "$@" 2>&1 | cat
