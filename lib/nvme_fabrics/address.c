/* Addresses on an IP fabric, and the other words that both sides' methods use. */
#include <netdb.h>
#include <penstock/control.h>
#include <penstock/nvme_fabrics.h>
#include <string.h>

const char *nvme_ana_state_name(enum nvme_ana_state state)
{
	switch (state) {
	case NVME_ANA_OPTIMIZED:
		return "optimized";
	case NVME_ANA_NON_OPTIMIZED:
		return "non_optimized";
	case NVME_ANA_PERSISTENT_LOSS:
		return "persistent_loss";
	case NVME_ANA_CHANGE:
		return "change";
	default:
		return "inaccessible";
	}
}

static int spell(struct nvme_ip_address *address)
{
	address->adrfam = address->any.sa_family == AF_INET6 ? "IPv6" : "IPv4";
	return getnameinfo(&address->any, address->length, address->traddr, sizeof(address->traddr),
			   address->trsvcid, sizeof(address->trsvcid),
			   NI_NUMERICHOST | NI_NUMERICSERV)
		       ? -EINVAL
		       : 0;
}

struct query {
	const char *adrfam, *traddr, *trsvcid;
	bool takes_names;
	struct nvme_ip_address *address;
	struct error *err;
};

static bool is_port(const char *text)
{
	size_t digits = strspn(text, "0123456789");

	return digits && digits <= 5 && !text[digits] && strtoul(text, NULL, 10) <= UINT16_MAX;
}

static int look_up(void *arg)
{
	const struct query *query = arg;
	const char *port = query->trsvcid ?: "0", *family = query->adrfam;
	struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
	size_t length = strlen(query->traddr);
	bool has_brackets = length > 2 && *query->traddr == '[' && query->traddr[length - 1] == ']';
	AUTO_FREE char *host =
		string_printf("%.*s", (int)length - 2 * has_brackets, query->traddr + has_brackets);

	if (family && strcasecmp(family, "IPv4") != 0 && strcasecmp(family, "IPv6") != 0)
		return error_set(query->err, -EINVAL, "adrfam is '%s'; TCP takes IPv4 or IPv6",
				 family);
	if (!is_port(port))
		return error_set(query->err, -EINVAL,
				 "trsvcid is '%s'; give a port's number, such as 4420", port);
	if (family)
		hints.ai_family = strcasecmp(family, "IPv6") ? AF_INET : AF_INET6;
	hints.ai_flags = AI_NUMERICSERV | (query->takes_names ? 0 : AI_NUMERICHOST);

	int rc = getaddrinfo(host, port, &hints, &found);

	if (rc && query->takes_names)
		return error_set(query->err, -EINVAL, "cannot find an %s address for '%s': %s",
				 family ?: "IP", host, gai_strerror(rc));
	if (rc)
		return error_set(query->err, -EINVAL, "'%s' is not an %s address", host,
				 family ?: "IPv4 or IPv6");
	*query->address = (struct nvme_ip_address){.length = found->ai_addrlen};
	memcpy(&query->address->v6, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	return spell(query->address) ? error_set(query->err, -EINVAL, "'%s' is too long", host) : 0;
}

int nvme_ip_address_parse(const char *adrfam, const char *traddr, const char *trsvcid,
			  struct nvme_ip_address *address, struct error *err)
{
	return look_up(&(struct query){adrfam, traddr, trsvcid, false, address, err});
}

int nvme_ip_address_resolve_wait(const char *adrfam, const char *traddr, const char *trsvcid,
				 struct nvme_ip_address *address, struct error *err)
{
	/* An address of the other family is no name to ask about. */
	if (!nvme_ip_address_parse(NULL, traddr, NULL, address, NULL))
		return nvme_ip_address_parse(adrfam, traddr, trsvcid, address, err);
	return blocking_call_wait(look_up,
				  &(struct query){adrfam, traddr, trsvcid, true, address, err});
}

int nvme_ip_address_of_socket(int fd, bool of_peer, struct nvme_ip_address *address)
{
	*address = (struct nvme_ip_address){.length = sizeof(address->v6)};
	if (of_peer ? getpeername(fd, &address->any, &address->length)
		    : getsockname(fd, &address->any, &address->length))
		return -errno;
	return spell(address);
}

bool nvme_ip_address_equal(const struct nvme_ip_address *a, const struct nvme_ip_address *b)
{
	return !strcmp(a->traddr, b->traddr) && !strcmp(a->trsvcid, b->trsvcid);
}
