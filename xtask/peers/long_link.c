// A switch whose ports have a rate and a delay, for kernels without netem.
//
// Usage:  long_link MEGABITS DELAY_MICROSECONDS DEVICE...
//
// It makes a TUN device of each name, says "ready", and runs until its input closes. The caller moves
// each device to a namespace, and gives the i-th, from 1, an IPv4 address that ends in i. Segments
// pass whole, so that one core carries several Gbit/s.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <net/if.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <netinet/ip.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { MOST_PORTS = 8, SECOND = 1000000000, RING_BYTES = 64 << 20 };
// What a port takes ahead of its wire, which lets this process be late by as much. The rest waits in
// the sender's own queue.
enum { QUEUE_NS = 2000000 };

typedef struct {
  int64_t arrival;
  ssize_t len;
  unsigned char bytes[sizeof(struct virtio_net_hdr) + IP_MAXPACKET];
} Packet;

// The packets that are on their way from one device, back to back in a ring.
typedef struct {
  int device;
  int64_t idle_from;
  unsigned char *ring;
  size_t head, tail;
} Port;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (int64_t)SECOND + time.tv_nsec;
}

static Packet *at(const Port *port, size_t place) { return (Packet *)(port->ring + place % RING_BYTES); }

static size_t room_of(const Packet *packet) { return (2 * sizeof(int64_t) + packet->len + 7) / 8 * 8; }

static int accepts(const Port *port, int64_t time) {
  return port->idle_from < time + QUEUE_NS && port->tail - port->head < RING_BYTES - 2 * sizeof(Packet);
}

static Port open_port(const char *name) {
  struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
  snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
  // A packet that starts near the ring's end runs on past it.
  Port port = {.device = open("/dev/net/tun", O_RDWR | O_NONBLOCK), .ring = malloc(RING_BYTES + sizeof(Packet))};
  if (port.device < 0 || !port.ring || ioctl(port.device, TUNSETIFF, &request) ||
      ioctl(port.device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4))
    err(1, "%s", name);
  return port;
}

static void take_in(Port *port, double ns_per_byte, int64_t delay) {
  for (int64_t time; accepts(port, time = now());) {
    Packet *packet = at(port, port->tail);
    packet->len = read(port->device, packet->bytes, sizeof packet->bytes);
    if (packet->len <= 0) return;
    port->idle_from = (port->idle_from > time ? port->idle_from : time) + packet->len * ns_per_byte;
    packet->arrival = port->idle_from + delay;
    port->tail += room_of(packet);
  }
}

static void deliver(Port *port, const Port *all, int count) {
  for (Packet *packet; port->head < port->tail && (packet = at(port, port->head))->arrival <= now();) {
    const unsigned char *ip = packet->bytes + sizeof(struct virtio_net_hdr);
    int is_ipv4 = ip[0] >> 4 == IPVERSION, to = ip[sizeof(struct iphdr) - 1] - 1;
    // A device that is down refuses it, and it is lost.
    if (is_ipv4 && to >= 0 && to < count) (void)!write(all[to].device, packet->bytes, packet->len);
    port->head += room_of(packet);
  }
  // So that a short link stays in the cache.
  if (port->head == port->tail) port->head = port->tail = 0;
}

int main(int argc, char **argv) {
  int count = argc - 3;
  if (count < 2 || count > MOST_PORTS) errx(2, "usage: long_link MEGABITS DELAY_MICROSECONDS DEVICE...");
  double ns_per_byte = 8e3 / atof(argv[1]);
  int64_t delay = atof(argv[2]) * 1e3;
  Port ports[MOST_PORTS];
  for (int i = 0; i < count; i++) ports[i] = open_port(argv[3 + i]);
  puts("ready");
  fflush(stdout);

  struct pollfd events[MOST_PORTS + 1];
  do {
    int64_t wait = SECOND - 1;
    for (int i = 0; i < count; i++) {
      Port *port = &ports[i];
      take_in(port, ns_per_byte, delay);
      deliver(port, ports, count);
    }
    int64_t time = now();
    for (int i = 0; i < count; i++) {
      const Port *port = &ports[i];
      int is_open = accepts(port, time);
      int64_t until_open = port->idle_from - QUEUE_NS / 2 - time;
      if (!is_open && until_open < wait) wait = until_open;
      if (port->head < port->tail && at(port, port->head)->arrival - time < wait) wait = at(port, port->head)->arrival - time;
      events[i] = (struct pollfd){.fd = is_open ? port->device : -1, .events = POLLIN};
    }
    events[count] = (struct pollfd){.fd = STDIN_FILENO, .events = POLLIN};
    ppoll(events, count + 1, &(struct timespec){.tv_nsec = wait > 0 ? wait : 0}, NULL);
  } while (!events[count].revents);
}
