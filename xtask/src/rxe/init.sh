#!/busybox sh
# The virtual machine's first process: it makes the host's files the root. A failure ends the machine.
set -e
for module in /modules/*; do /busybox insmod "$module"; done

/busybox mkdir /host
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=524288 host /host
for pair in proc:proc sysfs:sys devtmpfs:dev tmpfs:run; do
    /busybox mount -t "${pair%:*}" none "/host/${pair#*:}"
done
/busybox cp /busybox /guest.sh /command.sh /host/run
exec /busybox switch_root /host /bin/sh /run/guest.sh
