/* The options of TCP that both sides set. */
#include <netinet/tcp.h>
#include <penstock/nvme_fabrics.h>
#include <string.h>

static bool is_loopback(const struct nvme_ip_address *address)
{
	return address->any.sa_family == AF_INET
		       ? ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
		       : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

int nvme_ip_socket(const struct nvme_ip_address *address)
{
	int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	/* With no network to congest, pacing such as BBR's only costs timers and short segments. */
	if (fd >= 0 && is_loopback(address))
		setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
	return fd;
}

void nvme_ip_acknowledge(int fd)
{
	setsockopt(fd, IPPROTO_TCP, TCP_QUICKACK, &(int){1}, sizeof(int));
}
