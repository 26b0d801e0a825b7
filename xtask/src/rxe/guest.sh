# Brings up rxe0 and rxe1, at 10.7.0.1 and 10.7.0.2 on the two ends of a veth pair, and runs the command.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run/tmp RANKWISE_TESTS_IN_VM=1
mkdir "$TMPDIR"
ulimit -l unlimited

ip link set lo up
ip link add wire0 mtu 4200 type veth peer name wire1 mtu 4200
# Both addresses are this machine's, so Linux would take a short cut over lo, where no device
# listens. A rule that comes before the local table sends packets for the other end down the wire.
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
ip rule add priority 20 table local
ip rule delete priority 0
for end in 0 1; do
    ip address add "10.7.0.$((end + 1))/24" dev "wire$end"
    ip link set "wire$end" up
    ip rule add priority 10 iif lo oif "wire$end" to "10.7.0.$((2 - end))" table main
    rdma link add "rxe$end" type rxe netdev "wire$end"
done
for port in /sys/class/infiniband/*/ports/1; do
    until grep -q ACTIVE "$port/state" && grep -qs ffff:0a07 "$port"/gids/[0-3]; do sleep 0.1; done
done

code=0
sh /run/command.sh </dev/null >"$(echo /dev/vport*p1)" 2>"$(echo /dev/vport*p2)" || code=$?
echo "$code" >"$(echo /dev/vport*p3)"
# The ports have no flush.
sleep 0.2
exec /run/busybox poweroff -f
