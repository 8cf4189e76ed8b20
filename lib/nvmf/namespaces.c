/* The methods for a subsystem's namespaces. */
#include "internal.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

struct namespace_args {
	const char *nqn;
	json_t *namespace, *identity;
	uint32_t nsid;
	bool shared;
};

struct members {
	const char *bdev_name, *nguid, *eui64;
	uint32_t nsid, anagrpid;
	uuid_t uuid;
};

/* `id` is all zeros, and stays so where there is no text. Dashes may part the bytes. */
static int parse_id(const char *name, const char *text, uint8_t *id, size_t size, struct error *err)
{
	size_t i = 0;

	if (!text)
		return 0;
	for (; i < size; i++, text += 2) {
		text += i && *text == '-';
		if (!isxdigit((unsigned char)text[0]) || !isxdigit((unsigned char)text[1]))
			break;
		id[i] = strtoul((char[]){text[0], text[1], '\0'}, NULL, 16);
	}
	if (i == size && !*text)
		return 0;
	return error_set(err, -EINVAL, "%s must be %zu hexadecimal digits", name, 2 * size);
}

/* NULL for one of all zeros. */
static json_t *id_json(const uint8_t *id, size_t size)
{
	char text[2 * sizeof(uuid_t) + 1];

	for (size_t i = 0; i < size; i++)
		snprintf(&text[2 * i], sizeof("FF"), "%02X", id[i]);
	return text[strspn(text, "0")] ? json_string(text) : NULL;
}

json_t *nvmf_namespace_json(const struct nvmet_subsystem *target,
			    const struct nvmet_namespace *namespace)
{
	const struct nvmet_namespace_ids *ids = &namespace->ids;

	return json_pack("{si ss so* so* so so*}", "nsid", ids->nsid, "bdev_name",
			 namespace->desc ? bdev_of(namespace->desc)->name
					 : bdev_export_disk_name(namespace->export),
			 "nguid", id_json(ids->nguid, sizeof(ids->nguid)), "eui64",
			 id_json(ids->eui64, sizeof(ids->eui64)), "uuid", rpc_json_uuid(ids->uuid),
			 "anagrpid",
			 target->options.reports_ana ? json_integer(ids->ana_group) : NULL);
}

static int add_wait(struct nvmf_subsystem *subsystem, const void *data, json_t **result,
		    struct error *err)
{
	typedef struct members rpc_args;
	static const struct rpc_param table[] = {
		RPC_REQUIRED(bdev_name, ""),	  RPC_OPTIONAL(nsid, ""),
		RPC_OPTIONAL(uuid, ""),		  RPC_OPTIONAL(nguid, ""),
		RPC_OPTIONAL(eui64, ""),	  RPC_UNSUPPORTED(ptpl_file),
		RPC_ONLY(no_auto_visible, false), RPC_OPTIONAL(anagrpid, ""),
		RPC_IGNORED(hide_metadata),	  {0},
	};
	const struct namespace_args *args = data;
	struct nvmet_namespace_ids ids = {0};
	struct members members = {0};

	if (subsystem == nvmf_discovery)
		return error_set(err, -EINVAL, "it is for discovery, and has no namespaces");
	if (rpc_decode_object("namespace", table, args->namespace, &members, err) ||
	    parse_id("nguid", members.nguid, ids.nguid, sizeof(ids.nguid), err) ||
	    parse_id("eui64", members.eui64, ids.eui64, sizeof(ids.eui64), err))
		return err->code;
	ids.nsid = members.nsid;
	ids.ana_group = members.anagrpid;
	uuid_copy(ids.uuid, members.uuid);

	int nsid = nvmet_namespace_add_wait(subsystem->target, members.bdev_name, args->identity,
					    ids, args->shared, err);

	if (nsid < 0)
		return nsid;
	*result = json_integer(nsid);
	return 0;
}

SUBSYSTEM_METHOD(
	nvmf_subsystem_add_ns, add_wait, struct namespace_args,
	RPC_GUARDED | RPC_SETS(subsystem_kind, "nqn", .part = "namespace",
			       .part_param = "namespace.nsid", .disk_param = "namespace.bdev_name",
			       .for_guest = true),
	"Claims a bdev as a namespace of a subsystem, and returns its NSID.",
	RPC_REQUIRED(namespace, "An object with `bdev_name`, and perhaps `nsid`, `uuid`, "
				"`nguid`, `eui64` and `anagrpid`"),
	RPC_OPTIONAL(
		shared,
		"Do not claim the bdev, so that a controller can wait on it for a guest that is migrating here"),
	BDEV_IDENTITY_PARAM);

static int remove_wait(struct nvmf_subsystem *subsystem, const void *data, json_t **result,
		       struct error *err)
{
	const struct namespace_args *args = data;

	(void)result;
	return nvmet_namespace_remove_wait(subsystem->target, args->nsid, err);
}

SUBSYSTEM_METHOD(nvmf_subsystem_remove_ns, remove_wait, struct namespace_args,
		 RPC_GUARDED | RPC_UNSETS(subsystem_kind, "nqn", .part = "namespace",
					  .part_param = "nsid"),
		 "Removes a namespace, once its requests have finished. Its bdev stays.",
		 RPC_REQUIRED(nsid, "The namespace"));
