/* From an address to a connection: TCP, TLS, and the first exchange of PDUs. */
#include "internal.h"

#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

/* For each step. One lost SYN takes a second. */
#define LEAST_TIMEOUT_US 3000000

static uint64_t timeout_us(const struct nvme_host *host)
{
	return MAX(host->options.keep_alive_timeout_ms * UINT64_C(1000), LEAST_TIMEOUT_US);
}

static int connect_wait(struct nvme_host *host, int fd)
{
	const struct nvme_ip_address *to = &host->options.address, *from = &host->options.source;
	/* A close, or our death, drops the writes that the kernel has not sent yet. */
	struct linger at_once = {.l_onoff = 1};
	int error = 0;

	if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
	    setsockopt(fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once)))
		return nvme_host_fail(host, -errno, "cannot set up a socket: %m");
	if (from->length && bind(fd, &from->any, from->length))
		return nvme_host_fail(host, -errno, "cannot send from %s: %m", from->traddr);
	if (connect(fd, &to->any, to->length) && errno != EINPROGRESS)
		error = errno;
	else if (fd_wait(fd, POLLOUT, timeout_us(host)) <= 0)
		error = ETIMEDOUT;
	else
		getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof(error)});
	return error ? nvme_host_fail(host, -error, "cannot connect: %s", strerror(error))
		     : host->failure.code;
}

static int agree_wait(struct nvme_host *host, int fd, struct tls *tls,
		      struct nvme_connection_terms *terms)
{
	struct nvme_tcp_initialize pdu = {
		.header = {.type = NVME_TCP_IC_REQUEST, .hlen = sizeof(pdu), .plen = sizeof(pdu)},
		.dgst = host->options.digests,
	};
	int rc = tls_send_wait(tls, fd, &pdu, sizeof(pdu), timeout_us(host));

	if (!rc)
		rc = tls_receive_wait(tls, fd, &pdu, sizeof(pdu), timeout_us(host));
	if (rc)
		return nvme_host_fail(host, rc, "it did not answer as an NVMe/TCP target (%s)%s",
				      strerror(-rc),
				      tls || rc == -ETIMEDOUT ? "" : "; if it uses TLS, give psk");
	if (pdu.header.type != NVME_TCP_IC_RESPONSE || pdu.header.hlen != sizeof(pdu) ||
	    pdu.header.plen != sizeof(pdu) || pdu.pfv || pdu.pda > NVME_TCP_MAX_PDA ||
	    pdu.maxh2cdata < NVME_TCP_MIN_H2C_DATA)
		return nvme_host_fail(host, -EPROTO,
				      "what listens there is no NVMe/TCP target; check the port");
	if (pdu.dgst != host->options.digests)
		return nvme_host_fail(host, -EPROTO,
				      "it does not agree on the digests; change hdgst and ddgst");
	*terms = (struct nvme_connection_terms){pdu.dgst, pdu.pda, round_down(pdu.maxh2cdata, 4)};
	return host->failure.code;
}

struct nvme_connection *host_dial_wait(struct nvme_host *host, const struct tls_psk *psk,
				       unsigned depth)
{
	struct nvme_connection *connection = NULL;
	struct nvme_connection_terms terms = {0};
	struct tls *tls = NULL;
	struct error err;

	if (host->failure.code)
		return NULL;

	int fd = nvme_ip_socket(&host->options.address);
	int rc = fd < 0 ? nvme_host_fail(host, -errno, "cannot make a socket: %m") : 0;

	host->dialing_fd = fd;
	rc = rc ?: connect_wait(host, fd);
	if (!rc && psk && tls_connect_wait(fd, psk, timeout_us(host), &tls, &err))
		rc = nvme_host_fail(host, err.code, "%s", err.message);
	rc = rc ?: agree_wait(host, fd, tls, &terms);
	host->dialing_fd = -1;
	if (!rc && !(connection = nvme_connection_create(fd, tls, terms, depth)))
		nvme_host_fail(host, -ENOMEM, "there is no memory for a connection");
	if (!connection) {
		tls_free(tls);
		close_fd(&fd);
	}
	return connection;
}
