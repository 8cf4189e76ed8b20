/*
 * Attaching drives as they appear on vfio-pci or uio_pci_generic.
 *
 * Each binding of a drive to its driver gets one attempt. So one that the operator has detached, or
 * that another process was using, is left alone until it has been plugged in or bound again.
 */
#include "drive.h"
#include "remote.h"

#include <penstock/app.h>
#include <penstock/env.h>
#include <penstock/pci.h>
#include <penstock/rpc_runtime.h>
#include <penstock/take_over.h>
#include <string.h>

#define DEFAULT_PERIOD_US 100000
#define LEAST_PERIOD_US 10000
#define LONGEST_PERIOD_US 10000000
#define SETTLING_US 500000 /* for whoever has bound a drive to finish preparing it */

struct sighting {
	struct list link;
	struct pci_bound bound;
	uint64_t first_ticks;
	bool is_done, has_complained;
};

static struct {
	bool enabled, is_running;
	uint64_t period_us;
	struct list sightings; /* one for each address that has ever had a drive */
	struct condition changed;
	struct config_object config;
} hotplug = {.sightings = LIST_INIT(hotplug.sightings)};

static struct sighting *sight(const struct pci_bound *bound)
{
	struct sighting *each, *sighting = NULL;

	list_for_each(each, &hotplug.sightings, link)
		if (!strcmp(each->bound.address, bound->address))
			sighting = each;
	if (!sighting) {
		sighting = zalloc(sizeof(*sighting));
		list_append(&hotplug.sightings, &sighting->link);
	}
	if (sighting->bound.binding != bound->binding)
		*sighting = (struct sighting){sighting->link, *bound, env_ticks(), false, false};
	return sighting;
}

static bool is_same_address(const char *text, const char *address)
{
	char parsed[PCI_ADDRESS_SIZE];

	return text && !pci_parse_address(text, parsed, NULL) && !strcmp(parsed, address);
}

void hotplug_leave_alone(const struct drive *drive)
{
	struct pci_bound bound;

	if (!pci_parse_address(drive->settings.traddr, bound.address, NULL) &&
	    (bound.binding = pci_binding(bound.address)))
		sight(&bound)->is_done = true;
}

static const struct drive *drive_at(const char *address)
{
	const struct drive *drive;

	list_for_each(drive, &drives, link)
		if (is_same_address(drive->settings.traddr, address))
			return drive;
	return NULL;
}

/* Whether a drive that has gone, or did not come at the start, was at this address. */
static bool is_awaited(const char *address)
{
	json_auto_t *calls = rpc_state_pending();
	const json_t *call;
	size_t i;

	json_array_foreach(calls, i, call) {
		const char *method = json_string_value(json_object_get(call, "method"));
		const json_t *traddr = json_object_get(json_object_get(call, "params"), "traddr");

		if (method && !strcmp(method, "bdev_nvme_attach_controller") &&
		    is_same_address(json_string_value(traddr), address))
			return true;
	}
	return false;
}

/* SPDK's names. */
static char *choose_name(void)
{
	for (unsigned number = 0;; number++) {
		char *name = string_printf("HotInNvme%u", number);

		if (!drive_has_name(name) && !remote_find(name) &&
		    !config_pending(&drive_kind, name))
			return name;
		free(name);
	}
}

static void attach_wait(struct sighting *sighting)
{
	const char *address = sighting->bound.address;
	AUTO_FREE char *name = choose_name();
	struct drive_settings settings = {name, "PCIe", address, .is_unchosen = true};
	struct drive *drive;
	struct error err;
	int status = drive_attach_wait(&settings, &drive, &err);

	if (!status) {
		ref_release(&drive->ref);
		log_notice("the new NVMe drive at %s is attached as %s", address, name);
		status = config_save_wait(&err);
		sighting->is_done = true;
	} else {
		sighting->is_done = status != -EACCES; /* its owner may yet be changed */
	}
	/* -EPERM is --pci-allowed's and --pci-blocked's. */
	if (status && status != -EPERM && !sighting->has_complained)
		log_warning("hotplug: %s", err.message);
	sighting->has_complained = true;
}

static void consider_wait(const struct pci_bound *bound)
{
	struct sighting *sighting = sight(bound);
	const struct drive *drive = drive_at(bound->address);
	struct error err;

	if (drive || sighting->is_done ||
	    env_ticks() - sighting->first_ticks < env_ticks_from_us(SETTLING_US))
		return;
	if (is_awaited(bound->address)) {
		app_retry_state_wait(&err);
		sighting->is_done = true;
	} else {
		attach_wait(sighting);
	}
}

static int list_drives(void *list)
{
	*(struct pci_bound **)list = pci_list_bound(NVME_PCI_CLASS);
	return 0;
}

/* Not during start-up, whose own calls attach drives by their proper names. */
static bool may_attach(void)
{
	return hotplug.enabled && app_is_ready() && !app_is_stopping() &&
	       !take_over_holds(TAKE_OVER_OBJECTS);
}

static void watch_wait(void *arg)
{
	(void)arg;
	while (hotplug.enabled) {
		AUTO_FREE struct pci_bound *list = NULL;

		if (may_attach())
			blocking_call_wait(list_drives, &list);
		for (struct pci_bound *each = list; each && each->binding && may_attach(); each++)
			consider_wait(each);
		if (rpc_condition_wait(&hotplug.changed, MAX(hotplug.period_us, LEAST_PERIOD_US)) ==
		    -ECANCELED)
			break;
	}
	hotplug.is_running = false;
}

/* A successor leaves the same drives alone. Each key is an address, and its value a binding. */

static int save_sightings(struct take_over_part *part, json_t *state, struct error *err)
{
	const struct sighting *each;

	(void)part;
	(void)err;
	list_for_each(each, &hotplug.sightings, link)
		if (each->is_done)
			json_object_set_new(state, each->bound.address,
					    json_integer((json_int_t)each->bound.binding));
	return 0;
}

static int adopt_sightings_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	const char *address;
	json_t *binding;

	(void)part;
	json_object_foreach(state, address, binding) {
		struct pci_bound bound = {.binding = json_integer_value(binding)};

		if (pci_parse_address(address, bound.address, err))
			return err->code;
		sight(&bound)->is_done = true;
	}
	return 0;
}

TAKE_OVER_PART(hotplug, .kind = "NVMe hotplug", .rank = TAKE_OVER_DAEMON,
	       .objects = {.save = save_sightings, .adopt_wait = adopt_sightings_wait});

static void save(const struct config_object *object, json_t *calls)
{
	(void)object;
	config_call(
		calls, "bdev_nvme_set_hotplug",
		json_pack("{sb so}", "enable", true, "period_us", rpc_json_u64(hotplug.period_us)));
}

static const struct config_kind hotplug_kind = {
	.name = "NVMe hotplug",
	.subsystem = "bdev",
	.stage = CONFIG_SETTINGS,
	.save = save,
	.hands_over = true,
};

struct hotplug_args {
	bool enable;
	uint64_t period_us;
};

static int set_hotplug(const void *data, json_t **result, struct error *err)
{
	const struct hotplug_args *args = data;

	(void)result;
	if (args->enable && !hotplug.is_running && fiber_spawn(watch_wait, NULL))
		return error_set(err, -ENOMEM, "no memory is left to watch for drives");
	hotplug.is_running |= args->enable;
	hotplug.enabled = args->enable;
	hotplug.period_us = MIN(args->period_us ?: DEFAULT_PERIOD_US, LONGEST_PERIOD_US);
	condition_broadcast(&hotplug.changed);
	if (!args->enable)
		config_remove(&hotplug.config);
	else if (!hotplug.config.entry)
		config_add(&hotplug.config, &hotplug_kind, "");
	config_changed(&hotplug.config);
	return 0;
}

RPC_METHOD(bdev_nvme_set_hotplug, set_hotplug, struct hotplug_args,
	   RPC_ANYTIME | RPC_SETS(hotplug_kind, NULL),
	   "Attaches every drive that is or comes to be on `vfio-pci` or `uio_pci_generic`, as "
	   "`HotInNvme0` and so on. A drive's removal is noticed without this.",
	   RPC_REQUIRED(enable, "Whether to do so"),
	   RPC_OPTIONAL(period_us, "How often to look, from 10 ms to 10 s. 0 means 100 ms"));
