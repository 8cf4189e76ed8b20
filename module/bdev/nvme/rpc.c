/* The methods for NVMe controllers. */
#include "drive.h"
#include "remote.h"
#include "remote_rpc.h"

#include <penstock/bdev_rpc.h>
#include <penstock/keyring.h>
#include <penstock/pci.h>
#include <string.h>

#define KELVIN_AT_ZERO_CELSIUS 273

static int check_local(const struct attach_args *args, struct error *err)
{
	if (!nvme_transport_find(args->trtype, err))
		return error_set(err, -ENODEV,
				 "trtype '%s' is not supported; use PCIe, TCP or VFIOUSER",
				 args->trtype);
	if (args->psk)
		return error_set(err, -ENOTSUP, "psk: only TCP has TLS; leave it out");
	if (remote_find(args->name))
		return error_set(
			err, -EALREADY,
			"an NVMe controller on TCP is named %s already; choose another name",
			args->name);
	return 0;
}

static int attach_wait(const void *data, json_t **result, struct error *err)
{
	const struct attach_args *args = data;
	struct drive_settings settings = {
		args->name,	   args->trtype, args->traddr, args->num_io_queues,
		args->bounce_only, args->twins,	 false};
	const struct disk *disk;
	struct drive *drive;

	if (!*args->name)
		return error_set(err, -EINVAL, "name: an NVMe controller needs one, such as Nvme0");
	if (!strcasecmp(args->trtype, "TCP"))
		return remote_rpc_attach_wait(args, result, err);
	if (check_local(args, err))
		return err->code;

	int status = drive_attach_wait(&settings, &drive, err);

	if (status)
		return status;
	*result = json_array();
	list_for_each(disk, &drive->disks, link)
		json_array_append_new(*result, json_string(disk->bdev.name));
	ref_release(&drive->ref);
	return 0;
}

RPC_METHOD(
	bdev_nvme_attach_controller, attach_wait, struct attach_args,
	RPC_RUNTIME | RPC_MAKES(drive_kind, "name", .is_remote = drive_is_remote,
				.needs = &keyring_kind, .needs_param = "psk"),
	"Takes over an NVMe controller, makes a bdev of each namespace, and returns their names. On TCP, a name that exists gets a further path.",
	RPC_REQUIRED(name, "The controller's name. `Nvme0` gives the bdevs `Nvme0n1` and so on"),
	RPC_REQUIRED(trtype, "The transport, `PCIe`, `TCP` or `VFIOUSER`, in any case"),
	RPC_REQUIRED(
		traddr,
		"Its PCI address, IP address or host name, or the folder of its vfio-user socket"),
	RPC_OPTIONAL(num_io_queues, "The most queue pairs to use; one for each reactor by default",
		     RPC_RANGE(1, 65536)),
	RPC_OPTIONAL(
		bounce_only,
		"Pin no guest, and copy all data, as a guest on huge pages needs if it has a balloon",
		RPC_DEFAULT(false)),
	RPC_OPTIONAL(subnqn, "TCP: the subsystem's name, which is required"),
	RPC_OPTIONAL(hostnqn, "TCP: the name by which the target knows this host"), PATH_PARAMS,
	RPC_OPTIONAL(multipath, "TCP: `disable` refuses a name that exists. The others are alike",
		     RPC_CHOICES("multipath", "failover", "disable")),
	RPC_OPTIONAL(
		multipath_opts,
		"TCP: an object with `policy`, `selector` and `min_io`, as in bdev_nvme_set_multipath_policy"),
	RPC_SAVED(other_paths, "The further paths. The call succeeds when any path connects"),
	RPC_SAVED(twins, "Its keys are the namespaces whose identifiers another drive has too"),
	RPC_ONLY(prchk_reftag, false), RPC_ONLY(prchk_guard, false),
	RPC_ONLY(allow_unrecognized_csi, false), RPC_UNSUPPORTED(dhchap_key),
	RPC_UNSUPPORTED(dhchap_ctrlr_key), RPC_IGNORED(hostsvcid), RPC_IGNORED(priority),
	RPC_IGNORED(fabrics_connect_timeout_us), RPC_IGNORED(max_bdevs));

static bool is_at(const struct drive *drive, const char *traddr)
{
	char address[PCI_ADDRESS_SIZE];

	return !strcmp(traddr, drive->settings.traddr) ||
	       !strcmp(pci_parse_address(traddr, address, NULL) ? traddr : address,
		       drive->info->link->address);
}

static int detach_wait(const void *data, json_t **result, struct error *err)
{
	const struct attach_args *args = data;
	struct drive *drive = drive_get(args->name, err);

	(void)result;
	if (remote_get(args->name))
		return remote_rpc_detach_wait(remote_get(args->name), args, err);
	if (!drive)
		return -ENODEV;
	if ((args->trtype && strcasecmp(args->trtype, drive->settings.trtype)) ||
	    (args->traddr && !is_at(drive, args->traddr)))
		return error_set(err, -ENXIO,
				 "NVMe controller %s is at %s %s, not where trtype and traddr say",
				 args->name, drive->settings.trtype, drive->info->link->address);
	if (disks_guard_removal(&drive->disks, err))
		return err->code;
	hotplug_leave_alone(drive);
	config_remove(&drive->config);
	drive_detach_wait(drive);
	return 0;
}

RPC_METHOD(
	bdev_nvme_detach_controller, detach_wait, struct attach_args,
	RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(drive_kind, "name"),
	"Removes a controller's bdevs, and shuts it down. On TCP, an address picks the paths to remove, and the controller goes with its last.",
	RPC_REQUIRED(name, "The controller"),
	RPC_OPTIONAL(trtype, "Detach it only if it has this transport"),
	RPC_OPTIONAL(traddr, "Detach it only if it has this address"),
	RPC_OPTIONAL(adrfam, "TCP: only paths of this family"),
	RPC_OPTIONAL(trsvcid, "TCP: only paths to this port"),
	RPC_OPTIONAL(subnqn, "TCP: only if it is this subsystem"),
	RPC_OPTIONAL(hostaddr, "TCP: only paths from this address"), RPC_IGNORED(hostsvcid));

static json_t *describe_wait(struct drive *drive)
{
	static const char *const states[] = {"enabled", "resetting", "failed"};
	struct pair_stats stats = pairs_stats_wait(drive);
	const struct nvme_info *info = drive->info;
	json_t *counters = json_pack(
		"{so so so so so so so so}", "prp_transfers",
		rpc_json_u64(stats.queue.prp_transfers), "sgl_transfers",
		rpc_json_u64(stats.queue.sgl_transfers), "bounced", rpc_json_u64(stats.bounced),
		"doorbells", rpc_json_u64(stats.queue.doorbells), "retries",
		rpc_json_u64(stats.retried), "aborts", rpc_json_u64(drive->aborts), "resets",
		rpc_json_u64(drive->resets), "duplicates", rpc_json_u64(stats.queue.duplicates));

	return json_pack("{ss s[{ss so si s{ss ss ss} si si sb so}]}", "name", drive->settings.name,
			 "ctrlrs", "state", states[drive->state], "trid", drive_json_trid(drive),
			 "cntlid", info->identify.cntlid, "host", "nqn", "", "addr", "", "svcid",
			 "", "numa_id", info->link->numa_node, "num_io_queues", drive->pair_count,
			 "shadow_doorbells", info->shadow_doorbells, "counters", counters);
}

static int get_controllers_wait(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct bdev_name_args *)data)->name;
	struct drive *drive;

	if (name && !remote_get(name) && !drive_get(name, err))
		return -EINVAL;
	*result = json_array();
	list_for_each(drive, &drives, link) {
		if (!drive->attached || drive->ref.going ||
		    (name && strcmp(name, drive->settings.name)))
			continue;
		ref_hold(&drive->ref);
		json_array_append_new(*result, describe_wait(drive));
		ref_release(&drive->ref);
	}
	remotes_describe(name, *result);
	return 0;
}

RPC_METHOD(bdev_nvme_get_controllers, get_controllers_wait, struct bdev_name_args, RPC_RUNTIME,
	   "Describes NVMe controllers, with their state and counters.",
	   RPC_OPTIONAL(name, "One controller; all of them by default"));

struct reset_args {
	const char *name;
	uint32_t cntlid;
};

static int reset_wait(const void *data, json_t **result, struct error *err)
{
	const struct reset_args *args = data;
	struct drive *drive = drive_get(args->name, err);

	(void)result;
	if (remote_get(args->name))
		return remote_rpc_reset_wait(remote_get(args->name), args->cntlid, err);
	if (!drive)
		return -ENODEV;
	if (args->cntlid && args->cntlid != drive->info->identify.cntlid)
		return error_set(err, -ENODEV, "NVMe controller %s has cntlid %u, not %u",
				 args->name, drive->info->identify.cntlid, args->cntlid);
	ref_hold(&drive->ref);

	int status = keeper_reset_wait(drive, err);

	ref_release(&drive->ref);
	return status ? error_prefix(err, "cannot reset NVMe controller %s", args->name) : 0;
}

RPC_METHOD(bdev_nvme_reset_controller, reset_wait, struct reset_args, RPC_RUNTIME,
	   "Resets a controller, even one that has failed. Requests wait, and none is lost.",
	   RPC_REQUIRED(name, "The controller"),
	   RPC_OPTIONAL(cntlid, "Reset it only if it has this ID; 0 matches any",
			RPC_RANGE(0, UINT16_MAX)));

static json_t *describe_health(const struct nvme_info *info, const char *traddr,
			       const struct nvme_health_log *log)
{
	const struct {
		const char *name;
		struct nvme_u128 value;
	} counters[] = {
		{"available_spare_percentage", {.low = log->available_spare}},
		{"available_spare_threshold_percentage", {.low = log->available_spare_threshold}},
		{"percentage_used", {.low = log->percentage_used}},
		{"data_units_read", log->data_units_read},
		{"data_units_written", log->data_units_written},
		{"host_read_commands", log->host_reads},
		{"host_write_commands", log->host_writes},
		{"controller_busy_time", log->busy_minutes},
		{"power_cycles", log->power_cycles},
		{"power_on_hours", log->power_on_hours},
		{"unsafe_shutdowns", log->unsafe_shutdowns},
		{"media_errors", log->media_errors},
		{"num_err_log_entries", log->error_log_entries},
		{"warning_temperature_time_minutes", {.low = log->warning_temperature_minutes}},
		{"critical_composite_temperature_time_minutes",
		 {.low = log->critical_temperature_minutes}},
	};
	json_t *health =
		json_pack("{ss ss ss ss si si}", "model_number", info->model, "serial_number",
			  info->serial, "firmware_revision", info->firmware, "traddr", traddr,
			  "critical_warning", log->critical_warning, "temperature_celsius",
			  log->temperature_kelvin - KELVIN_AT_ZERO_CELSIUS);

	for (size_t i = 0; i < ARRAY_SIZE(counters); i++) {
		struct nvme_u128 value = counters[i].value;

		json_object_set_new(health, counters[i].name,
				    rpc_json_u64(value.high ? UINT64_MAX : value.low));
	}
	return health;
}

static int get_remote_health_wait(const char *name, json_t **result, struct error *err)
{
	AUTO_FREE char *traddr = NULL;
	struct nvme_health_log log;
	struct nvme_info info;

	if (remote_rpc_read_health_wait(remote_get(name), &log, &info, &traddr, err))
		return error_prefix(err, "cannot read the health of NVMe controller %s", name);
	*result = describe_health(&info, traddr, &log);
	return 0;
}

static int get_health_wait(const void *data, json_t **result, struct error *err)
{
	const char *name = ((const struct bdev_name_args *)data)->name;
	struct drive *drive = drive_get(name, err);
	struct nvme_health_log log;

	if (remote_get(name))
		return get_remote_health_wait(name, result, err);
	if (!drive)
		return RPC_INTERNAL_ERROR;
	ref_hold(&drive->ref);

	int status = drive_call_wait(drive, drive_read_health, &log, err);

	if (!status)
		*result = describe_health(drive->info, drive->info->link->address, &log);
	ref_release(&drive->ref);
	return status ? error_prefix(err, "cannot read the health of NVMe controller %s", name) : 0;
}

RPC_METHOD(bdev_nvme_get_controller_health_info, get_health_wait, struct bdev_name_args,
	   RPC_RUNTIME, "Reads a controller's health log.", RPC_REQUIRED(name, "The controller"));
