/* The hosts that may reach a subsystem over a fabric, and their keys. */
#include "internal.h"

#include <penstock/keyring.h>
#include <penstock/nvme_tls.h>
#include <string.h>

struct nvmf_host *nvmf_host_find(const struct nvmf_subsystem *subsystem, const char *nqn)
{
	struct nvmf_host *host;

	list_for_each(host, &subsystem->hosts, link)
		if (!strcmp(host->nqn, nqn))
			return host;
	return NULL;
}

bool nvmf_allows_host(const struct nvmf_subsystem *subsystem, const char *nqn)
{
	return subsystem->allow_any_host || nvmf_host_find(subsystem, nqn);
}

const struct secret *nvmf_host_key(const char *subnqn, const char *hostnqn, uint64_t *serial,
				   struct error *err)
{
	const struct nvmf_subsystem *subsystem = nvmf_subsystem_get(subnqn, err);
	const struct nvmf_host *host = subsystem ? nvmf_host_find(subsystem, hostnqn) : NULL;

	if (host && host->psk) {
		*serial = host->serial;
		return keyring_find(host->psk, err);
	}
	if (subsystem)
		error_set(err, -ENOKEY,
			  "host %s has no key for subsystem %s; see nvmf_subsystem_add_host",
			  hostnqn, subnqn);
	return NULL;
}

void nvmf_host_free(struct nvmf_host *host)
{
	list_remove(&host->link);
	if (host->psk)
		keyring_release(host->psk);
	free(host->psk);
	free(host->nqn);
	free(host);
}

struct host_args {
	const char *nqn, *host, *psk;
	bool allow_any_host;
};

static int check_new_host(const struct nvmf_subsystem *subsystem, const struct host_args *args,
			  struct error *err)
{
	if (nvmet_check_nqn("host", args->host, err))
		return err->code;
	if (nvmf_host_find(subsystem, args->host))
		return error_set(err, -EEXIST, "it allows host %s already", args->host);
	if (!args->psk)
		return 0;

	const struct secret *key = keyring_find(args->psk, err);

	if (!key)
		return err->code;
	return nvme_tls_check_key(key, err) ? error_prefix(err, "key %s", args->psk) : 0;
}

static int add_host(struct nvmf_subsystem *subsystem, const void *data, json_t **result,
		    struct error *err)
{
	static uint64_t last_serial;
	const struct host_args *args = data;

	(void)result;
	if (check_new_host(subsystem, args, err))
		return RPC_INTERNAL_ERROR;

	struct nvmf_host *host = zalloc(sizeof(*host));

	host->nqn = string_copy(args->host);
	host->serial = ++last_serial;
	if (args->psk) {
		host->psk = string_copy(args->psk);
		keyring_hold(host->psk);
	}
	list_append(&subsystem->hosts, &host->link);
	config_changed(&subsystem->config);
	nvmf_discovery_changed();
	return 0;
}

#define HOST_PART .part = "host", .part_param = "host"
#define HOST_PARAM RPC_REQUIRED(host, "The host's NQN")

SUBSYSTEM_METHOD(nvmf_subsystem_add_host, add_host, struct host_args,
		 RPC_SETS(subsystem_kind, "nqn", HOST_PART, .needs = &keyring_kind,
			  .needs_param = "psk"),
		 "Lets a host connect to a subsystem over TCP, and find it by discovery.",
		 HOST_PARAM,
		 RPC_OPTIONAL(psk, "The name of a key in the keyring; the host must then use TLS"),
		 RPC_UNSUPPORTED(dhchap_key), RPC_UNSUPPORTED(dhchap_ctrlr_key));

static bool is_connected(const struct nvmf_subsystem *subsystem, const char *hostnqn)
{
	const struct nvmf_association *association;

	list_for_each(association, &subsystem->associations, link)
		if (!strcmp(association->visitor->nqn, hostnqn))
			return true;
	return false;
}

static int remove_host_wait(struct nvmf_subsystem *subsystem, const void *data, json_t **result,
			    struct error *err)
{
	const struct host_args *args = data;
	struct nvmf_host *host = nvmf_host_find(subsystem, args->host);

	(void)result;
	if (!host)
		return error_set(err, RPC_INTERNAL_ERROR, "host %.230s is not on its list",
				 args->host);
	if (is_connected(subsystem, args->host) && nvmet_guard_namespaces(subsystem->target, err))
		return err->code;
	nvmf_host_free(host);
	config_changed(&subsystem->config);
	nvmf_discovery_changed();
	nvmf_associations_drop_wait(subsystem, NULL, args->host);
	return 0;
}

SUBSYSTEM_METHOD(
	nvmf_subsystem_remove_host, remove_host_wait, struct host_args,
	RPC_GUARDED | RPC_UNSETS(subsystem_kind, "nqn", HOST_PART),
	"Takes a host off a subsystem's list, and disconnects it. Returns when none of its "
	"commands can reach a disk any more.",
	HOST_PARAM, RPC_IGNORED(timeout_ms));

static int allow_any_host(struct nvmf_subsystem *subsystem, const void *data, json_t **result,
			  struct error *err)
{
	const struct host_args *args = data;

	(void)result, (void)err;
	subsystem->allow_any_host = args->allow_any_host;
	config_changed(&subsystem->config);
	nvmf_discovery_changed();
	return 0;
}

SUBSYSTEM_METHOD(
	nvmf_subsystem_allow_any_host, allow_any_host, struct host_args,
	RPC_SETS(subsystem_kind, "nqn"),
	"Says whether hosts that are not on a subsystem's list may connect over TCP. Those "
	"that are connected stay.",
	RPC_REQUIRED(allow_any_host, "Whether they may"));
