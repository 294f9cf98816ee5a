# Runs the command "$@". When its own input closes, as it does however Paceline dies, it ends all that
# the command has started. It prints two lines: its watcher's process id, and the command's exit status.
#
# On Linux it is a subreaper: a process whose parent has died becomes its child. So killing its children
# until there are none leaves nothing.

# Fails if there are none.
signal_children() {
  signal=$1 result=1
  for stat in /proc/[0-9]*/stat; do
    read -r line <"$stat" || continue
    id=${line%% *}
    # After the name in brackets come the state and the parent.
    set -- ${line##*) }
    [ "$2" = $$ ] && [ "$id" != "$watcher" ] && kill -s "$signal" "$id" && result=0
  done
  return $result
}

watch() {
  read -r watcher _ </proc/self/stat
  read -r _ <&3
  signal_children TERM
  kill -s TERM 0
  sleep 2
  while signal_children KILL; do sleep 0.05; done
  kill -s KILL 0
}

exec 3<&0 4>&1 </dev/null >&2
trap '' TERM PIPE
watch 4>&- >/dev/null 2>&1 &
# Unlike an ignored signal, a caught one is not passed on to the command.
trap : TERM PIPE
echo $! >&4

(exec "$@" 3<&- 4>&-)
echo $? >&4 2>/dev/null
until wait; do :; done
