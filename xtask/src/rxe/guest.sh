# Brings up rxe0 and rxe1, at 10.7.0.1 and 10.7.0.2 on the two ends of a veth pair, and runs the command.
# A second rail, rxe0_spare0 and rxe0_spare1 on spare0 and spare1, stays down until a test wants it.
# Those names sort between the others, so ranks 0 and 1 still start on rxe0 and rxe1.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run/tmp RANKWISE_TESTS_IN_VM=1
mkdir "$TMPDIR"
ulimit -l unlimited

# Soft-RoCE ends a queue pair when it can't send a read's packet, and ranks can fill the default 1,000.
echo 100000 >/proc/sys/net/core/netdev_max_backlog
ip link set lo up
# Both addresses are this machine's, so Linux would take a short cut over lo, where no device
# listens. A rule that comes before the local table sends packets for the other end down the wire.
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
ip rule add priority 20 table local
ip rule delete priority 0
rail() {
    ip link add "${1}0" mtu 4200 type veth peer name "${1}1" mtu 4200
    for end in 0 1; do
        ip address add "$2.$((end + 1))/24" dev "$1$end"
        ip link set "$1$end" "$4"
        ip rule add priority 10 iif lo oif "$1$end" to "$2.$((2 - end))" table main
        rdma link add "$3$end" type rxe netdev "$1$end"
    done
}
rail wire 10.7.0 rxe up
rail spare 10.8.0 rxe0_spare down
for port in /sys/class/infiniband/rxe?/ports/1; do
    until grep -q ACTIVE "$port/state" && grep -qs ffff:0a07 "$port"/gids/[0-3]; do sleep 0.1; done
done

code=0
sh /run/command.sh </dev/null >"$(echo /dev/vport*p1)" 2>"$(echo /dev/vport*p2)" || code=$?
echo "$code" >"$(echo /dev/vport*p3)"
# The ports have no flush.
sleep 0.2
exec /run/busybox poweroff -f
