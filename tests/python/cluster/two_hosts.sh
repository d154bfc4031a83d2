#!/bin/sh
# Runs an mpirun command on two hosts, which are network namespaces with a cable between them. It
# must itself be started in a new one. Prints the bytes that went through the cable.
set -eu
if [ -n "${FAR:-}" ]; then  # called by mpirun in place of ssh, with a host and a command
  shift
  exec nsenter --net --uts --target "$FAR" sh -c "$*"
fi

unshare --net --uts sleep 300 >/dev/null 2>&1 &
export FAR=$!
trap 'kill $FAR' EXIT
until [ "$(cat /proc/$FAR/comm)" = sleep ]; do sleep 0.01; done
ip link add name near type veth peer name far netns $FAR
up() { echo "ip link set lo up && ip address add $2/24 dev $1 && ip link set $1 up"; }
sh -c "$(up near 10.0.0.1)"
nsenter --net --uts --target $FAR sh -c "hostname far && $(up far 10.0.0.2)"

launcher=$1
shift
$launcher --host 10.0.0.1,10.0.0.2 --mca plm_rsh_agent "$0" --mca pml ob1 --mca btl tcp,self "$@"
awk '$1 == "near:" { print $2 }' /proc/net/dev
