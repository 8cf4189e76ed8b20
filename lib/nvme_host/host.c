/* An association's life: connecting, enabling, and leaving. */
#include "internal.h"

#include <penstock/nvme_tls.h>
#include <uuid/uuid.h>

#define ADMIN_DEPTH (NVME_CONNECT_MIN_ADMIN_ENTRIES - 1)
#define READY_POLL_US 2000
#define SHUTDOWN_TIMEOUT_US 1000000

struct nvme_host *nvme_host_create(const struct nvme_host_options *options,
				   struct condition *changed)
{
	struct nvme_host *host = zalloc(sizeof(*host));

	host->options = *options;
	host->changed = changed;
	host->dialing_fd = -1;
	host->cntlid = NVME_CONTROLLER_ID_DYNAMIC;
	host->queues = zalloc((options->queue_count + 1) * sizeof(struct nvme_connection *));
	return host;
}

void nvme_host_destroy_wait(struct nvme_host *host)
{
	nvme_host_fail(host, -ECANCELED, "the association has been ended");
	for (unsigned i = 0; i < host->options.queue_count; i++)
		nvme_connection_destroy(host->queues[i]);
	nvme_connection_destroy(host->admin.connection);
	ref_retire(&host->ref);
	ref_drain_wait(&host->ref);
	free(host->queues);
	free(host);
}

/* The same for one name every time, since it is by this that a target knows a host again. */
static void derive_host_id(const char *hostnqn, uuid_t id)
{
	if (strncmp(hostnqn, NVME_UUID_NQN_PREFIX, strlen(NVME_UUID_NQN_PREFIX)) != 0 ||
	    uuid_parse(hostnqn + strlen(NVME_UUID_NQN_PREFIX), id))
		uuid_generate_sha1(id, *uuid_get_template("url"), hostnqn, strlen(hostnqn));
}

static int explain_refusal(const struct nvme_host *host, const struct host_command *connect,
			   struct error *err)
{
	uint16_t status = connect->status & NVME_STATUS_CODE;

	if (status == NVME_CONNECT_INVALID_HOST)
		return error_set(
			err, -EACCES,
			"it does not admit the host %s; add that to the subsystem's hosts, "
			"or give another hostnqn",
			host->options.hostnqn);
	if (status == NVME_CONNECT_INVALID_PARAMETERS && !connect->queue)
		return error_set(err, -ENOENT,
				 "it does not serve the subsystem %s there; check subnqn and the "
				 "target's listeners",
				 host->options.subnqn);
	return error_set(err, -ECONNREFUSED, "it refused Connect, with status %#x", status);
}

static int connect_queue_wait(struct nvme_host *host, struct nvme_connection *queue, unsigned id,
			      unsigned depth, struct error *err)
{
	struct nvme_connect_data data = {.cntlid = host->cntlid};
	struct host_command connect = {
		"Connect",
		.command = {.opcode = NVME_FABRICS_OPCODE,
			    .nsid = NVME_FABRICS_CONNECT,
			    .cdw10 = NVME_PUT(NVME_CONNECT_QUEUE_ID, id),
			    .cdw11 = NVME_PUT(NVME_CONNECT_QUEUE_SIZE, depth),
			    .cdw12 = id ? 0 : host->options.keep_alive_timeout_ms},
		.data = {&data, sizeof(data)},
		.queue = queue,
	};

	derive_host_id(host->options.hostnqn, data.hostid);
	memcpy(data.subnqn, host->options.subnqn, NVME_NQN_SIZE);
	memcpy(data.hostnqn, host->options.hostnqn, NVME_NQN_SIZE);

	int rc = host_run_wait(host, &connect, err);

	if (rc)
		return rc == -EREMOTEIO ? explain_refusal(host, &connect, err) : rc;
	if (NVME_GET(NVME_CONNECT_AUTH_REQUIRED, connect.value))
		return error_set(
			err, -ENOTSUP,
			"it asks for DH-HMAC-CHAP, which is not supported; use TLS instead");
	if (!id)
		host->cntlid = NVME_GET(NVME_CONNECT_CONTROLLER_ID, connect.value);
	return 0;
}

static int get_property_wait(struct nvme_host *host, enum nvme_register offset, uint64_t *value,
			     struct error *err)
{
	bool is_wide = offset == NVME_REG_CAP;
	struct host_command get = {
		"Property Get",
		.command = {.opcode = NVME_FABRICS_OPCODE,
			    .nsid = NVME_FABRICS_PROPERTY_GET,
			    .cdw10 = is_wide ? NVME_PROPERTY_8_BYTES : NVME_PROPERTY_4_BYTES,
			    .cdw11 = offset},
	};
	int rc = host_run_wait(host, &get, err);

	*value = is_wide ? get.value : (uint32_t)get.value;
	return rc;
}

/* Writes CC, and waits for some bits of CSTS. */
static int configure_wait(struct nvme_host *host, uint32_t shutdown, uint32_t mask, uint32_t wanted,
			  struct error *err)
{
	uint64_t deadline_ticks = env_ticks() + env_ticks_from_us(host->options.admin_timeout_us);
	uint32_t page_shift = __builtin_ctz(host->info.page_size / NVME_MIN_PAGE_SIZE);
	struct host_command set = {
		"Property Set",
		.command = {.opcode = NVME_FABRICS_OPCODE,
			    .nsid = NVME_FABRICS_PROPERTY_SET,
			    .cdw11 = NVME_REG_CC,
			    .cdw12 = NVME_CC_EN | NVME_PUT(NVME_CC_SHN, shutdown) |
				     NVME_PUT(NVME_CC_MPS, page_shift) |
				     NVME_PUT(NVME_CC_IOSQES, NVME_SQE_SHIFT) |
				     NVME_PUT(NVME_CC_IOCQES, NVME_CQE_SHIFT)},
	};
	int rc = host_run_wait(host, &set, err);

	for (uint64_t status;
	     !rc && !(rc = get_property_wait(host, NVME_REG_CSTS, &status, err));) {
		if (status & NVME_CSTS_CFS)
			return error_set(err, -EIO, "it reports a fatal status");
		if ((status & mask) == wanted)
			break;
		if (env_ticks() > deadline_ticks)
			return error_set(err, -ETIMEDOUT, "it did not become ready");
		fiber_sleep_wait(READY_POLL_US);
	}
	return rc;
}

static int set_feature_wait(struct nvme_host *host, enum nvme_feature feature, uint32_t *value,
			    struct error *err)
{
	struct host_command set = {
		"Set Features",
		.command = {.opcode = NVME_ADMIN_SET_FEATURES, .cdw10 = feature, .cdw11 = *value}};
	int rc = host_run_wait(host, &set, err);

	*value = set.value;
	return rc;
}

static int enable_wait(struct nvme_host *host, uint64_t *cap, struct error *err)
{
	uint64_t version = 0;
	int rc = get_property_wait(host, NVME_REG_CAP, cap, err);

	host->info.page_size = NVME_MIN_PAGE_SIZE << NVME_GET(NVME_CAP_MPSMIN, *cap);
	rc = rc ?: configure_wait(host, NVME_SHN_NONE, NVME_CSTS_RDY, NVME_CSTS_RDY, err);
	if (rc)
		return rc;
	host_start_keep_alive(host);
	rc = get_property_wait(host, NVME_REG_VS, &version, err);
	host->info.version = version;
	return rc ?: host_identify_controller_wait(host, err);
}

static int start_events_wait(struct nvme_host *host, struct error *err)
{
	uint32_t events =
		host->info.identify.oaes &
		(NVME_OAES_NAMESPACE_CHANGES | NVME_OAES_ANA_CHANGES | NVME_OAES_DISCOVERY_CHANGES);
	int rc = events ? set_feature_wait(host, NVME_FEATURE_ASYNC_EVENTS, &events, err) : 0;

	if (unless_refused(rc))
		return rc;
	host_start_events(host);
	return 0;
}

static uint32_t capsule_data(const struct nvme_identify_controller *id)
{
	uint64_t size = id->ioccsz * UINT64_C(16);

	if (id->icdoff || size < sizeof(struct nvme_command))
		return 0;
	return MIN(size - sizeof(struct nvme_command), UINT32_MAX);
}

static int connect_io_queues_wait(struct nvme_host *host, const struct tls_psk *psk, uint64_t cap,
				  struct error *err)
{
	const struct nvme_identify_controller *id = &host->info.identify;
	unsigned count = host->options.queue_count;
	unsigned depth = MIN(NVME_GET(NVME_CAP_MQES, cap), NVME_CONNECTION_MAX_DEPTH);
	uint32_t queues = NVME_PUT(NVME_QUEUES_SQ, count - 1) | NVME_PUT(NVME_QUEUES_CQ, count - 1);

	if (id->cntrltype > NVME_CONTROLLER_IO || !depth)
		return error_set(err, -ENOTSUP, "its controller has no I/O queues; check subnqn");
	if (id->maxcmd > 1)
		depth = MIN(depth, id->maxcmd - 1U);

	int rc = set_feature_wait(host, NVME_FEATURE_QUEUES, &queues, err);

	count = MIN(count, NVME_GET(NVME_QUEUES_SQ, queues) + 1);
	count = MIN(count, NVME_GET(NVME_QUEUES_CQ, queues) + 1);
	for (unsigned i = 0; i < count && !rc; i++) {
		host->queues[i] = host_dial_wait(host, psk, depth);
		if (!host->queues[i])
			return host->failure.code;
		rc = connect_queue_wait(host, host->queues[i], i + 1, depth, err);
		nvme_connection_set_capsule_data(host->queues[i], capsule_data(id));
	}
	host->info.queue_count = count;
	return rc;
}

/* `psk` is NULL, or has a key for each version of identity. OpenSSL offers only one at a time. */
static int associate_wait(struct nvme_host *host, const struct tls_psk *psk, struct error *err)
{
	struct nvme_connection *admin = host_dial_wait(host, psk, ADMIN_DEPTH);
	uint64_t cap = 0;

	for (unsigned i = 1; i < NVME_TLS_VERSIONS && psk && host->failure.code == -EACCES; i++) {
		host->failure.code = 0; /* nobody has seen it, since there has been no wait */
		admin = host_dial_wait(host, ++psk, ADMIN_DEPTH);
	}
	if (!admin || host_drive(&host->admin, host, admin))
		return host->failure.code;

	int rc =
		connect_queue_wait(host, NULL, 0, ADMIN_DEPTH, err) ?: enable_wait(host, &cap, err);

	if (!rc && host->options.queue_count)
		rc = connect_io_queues_wait(host, psk, cap, err);
	return rc ?: start_events_wait(host, err);
}

int nvme_host_connect_wait(struct nvme_host *host, const struct secret *key, struct error *err)
{
	AUTO_SECRET struct tls_psk *psk =
		key ? secret_alloc(NVME_TLS_VERSIONS * sizeof(*psk)) : NULL;
	struct error why = {0};
	int rc = 0;

	for (unsigned i = 0; key && i < NVME_TLS_VERSIONS && !rc; i++)
		rc = psk ? nvme_tls_derive_version(key, i, host->options.hostnqn,
						   host->options.subnqn, &psk[i], &why)
			 : error_set(&why, -ENOMEM, "there is no memory for a key");
	rc = rc ?: associate_wait(host, psk, &why);
	/* A target may hang up as it refuses, and the refusal says more. */
	if (rc && !why.code)
		why = host->failure;
	if (rc)
		nvme_host_fail(host, rc, "%s", why.message);
	return rc ? error_set(err, rc, "%s", why.message) : 0;
}

void nvme_host_shut_down_wait(struct nvme_host *host)
{
	if (host->failure.code)
		return;
	host->options.admin_timeout_us = MIN(host->options.admin_timeout_us, SHUTDOWN_TIMEOUT_US);
	if (configure_wait(host, NVME_SHN_NORMAL, NVME_CSTS_SHST,
			   NVME_PUT(NVME_CSTS_SHST, NVME_SHST_COMPLETE), NULL))
		return;
	/* Nothing is left unsent, and some targets log a reset as an error. */
	for (unsigned i = 0; i <= host->info.queue_count; i++)
		setsockopt(nvme_connection_fd(i ? host->queues[i - 1] : host->admin.connection),
			   SOL_SOCKET, SO_LINGER, &(struct linger){0}, sizeof(struct linger));
}

uint64_t nvme_host_linger_us(const struct nvme_host *host)
{
	const struct nvme_identify_controller *id = &host->info.identify;
	uint64_t timeout_ms =
		round_up(host->options.keep_alive_timeout_ms, MAX(id->kas, 1) * 100UL);

	return ((id->ctratt & NVME_CTRATT_TRAFFIC_KEEPS_ALIVE ? 3 : 2) * timeout_ms + id->cqt) *
	       1000;
}
