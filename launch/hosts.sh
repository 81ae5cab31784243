#!/usr/bin/env bash
# hosts.sh HOSTFILE [flags]: trains on several hosts, which ssh must reach without a password and which must all
# have this folder at the same path. Each line of HOSTFILE is `name`, `name:ranks` or `name slots=ranks`.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""
[[ -r ${1:-} && ! -d $1 ]] || fail "the first argument must be a host file, with a line such as node1:4 for each host"

hosts="" ranks=0
host_line='^([[:alnum:]][[:alnum:]._-]*)((:|[[:space:]]+slots=)([1-9][0-9]*))?[[:space:]]*$'
while read -r line || [[ $line ]]; do
  line=${line%%#*}
  [[ $line =~ [^[:space:]] ]] || continue
  [[ $line =~ $host_line ]] || fail "$1 has the line '$line'; write name, name:ranks or name slots=ranks"
  hosts+=,${BASH_REMATCH[1]}:${BASH_REMATCH[4]:-1}
  ((ranks += ${BASH_REMATCH[4]:-1}))
done <"$1"
((ranks)) || fail "$1 names no host"

exec "${mpirun[@]}" -host "${hosts#,}" -n "$ranks" "$python" "$script" "${@:2}"
