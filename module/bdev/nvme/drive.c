/* The list of drives, and the life of each from attaching to detaching. */
#include "drive.h"

#include <penstock/bdev_identity.h>
#include <penstock/rpc.h>
#include <string.h>

/* Enough to keep any drive busy. Further requests wait their turn. */
#define QUEUE_DEPTH 255
#define SPAWN_RETRY_US 100000

struct list drives = LIST_INIT(drives);
static struct condition drive_gone;

static struct drive *find(const char *name)
{
	struct drive *drive;

	list_for_each(drive, &drives, link)
		if (!strcmp(drive->settings.name, name))
			return drive;
	return NULL;
}

bool drive_has_name(const char *name)
{
	return find(name);
}

struct drive *drive_get(const char *name, struct error *err)
{
	struct drive *drive = find(name);

	if (drive && drive->attached && !drive->ref.going)
		return drive;
	error_set(err, -ENODEV,
		  "No such device: no NVMe controller is named %s; bdev_nvme_get_controllers lists "
		  "them",
		  name);
	return NULL;
}

struct call {
	struct drive *drive;
	drive_job *job;
	void *arg;
	struct error *err;
};

static int run_job(void *arg)
{
	const struct call *call = arg;

	return call->job(call->drive->controller, call->arg, call->err);
}

int drive_call_locked_wait(struct drive *drive, drive_job *job, void *arg, struct error *err)
{
	return blocking_call_wait(run_job, &(struct call){drive, job, arg, err});
}

int drive_call_wait(struct drive *drive, drive_job *job, void *arg, struct error *err)
{
	ref_lock_wait(&drive->ref);

	int status = drive_call_locked_wait(drive, job, arg, err);

	ref_unlock(&drive->ref);
	return status;
}

int drive_read_health(struct nvme_controller *controller, void *log, struct error *err)
{
	return nvme_read_health(controller, log, err);
}

struct nvme_options drive_driver_options(const struct drive *drive)
{
	const struct drive_settings *settings = &drive->settings;

	return (struct nvme_options){
		.trtype = settings->trtype,
		.traddr = settings->traddr,
		.queue_count = MIN(settings->num_io_queues ?: UINT32_MAX, reactor_count()),
		.admin_timeout_us = drive->options.timeout_admin_us,
		.interrupts = true,
	};
}

void drive_set_controller(struct drive *drive, struct nvme_controller *controller)
{
	drive->controller = controller;
	drive->info = nvme_info(controller);
	drive->direct = drive->info->link->shares_dma_space && !drive->settings.bounce_only;
}

static int open_controller(struct nvme_controller *controller, void *arg, struct error *err)
{
	struct drive *drive = arg;
	struct nvme_options options = drive_driver_options(drive);
	int status = nvme_open(&options, &controller, err);

	if (status)
		return status;
	drive_set_controller(drive, controller);
	while (drive->pair_count < drive->info->queue_count) {
		struct nvme_queue *queue;

		status = nvme_queue_create(drive->controller, QUEUE_DEPTH, &queue, err);
		if (status)
			return status;

		struct queue_pair *pair = pair_create(drive, queue, drive->pair_count);

		drive->pairs[drive->pair_count++] = pair;
		status = nvme_alloc(drive->controller, BOUNCE_SIZE, DMA_PAGED, &pair->bounce.buffer,
				    err);
		if (status)
			return status;
		bounce_init(&pair->bounce, drive->info);
	}
	return 0;
}

static int close_controller(struct nvme_controller *controller, void *arg, struct error *err)
{
	const struct drive *drive = arg;

	(void)err;
	for (unsigned i = 0; i < drive->pair_count; i++)
		nvme_free(controller, &drive->pairs[i]->bounce.buffer);
	if (controller)
		nvme_close(controller);
	return 0;
}

static void destroy_wait(void *arg)
{
	struct drive *drive = arg;
	struct activity closing;

	disks_remove_wait(drive);
	activity_begin(&closing, "the shutdown of NVMe controller", drive->settings.name);
	keeper_dismiss(drive);
	ref_drain_wait(&drive->ref);
	pairs_stop_wait(drive);
	drive_call_wait(drive, close_controller, drive, NULL);
	activity_end(&closing);

	take_over_remove(&drive->take_over);
	list_remove(&drive->link);
	for (unsigned i = 0; i < drive->pair_count; i++)
		free(drive->pairs[i]);
	free(drive->pairs);
	free((char *)drive->settings.name);
	free((char *)drive->settings.traddr);
	json_decref(drive->settings.twins);
	free(drive);
	condition_broadcast(&drive_gone);
}

void drive_begin_detach_wait(struct drive *drive)
{
	if (!ref_retire(&drive->ref))
		return;
	/* Whoever deletes a drive has taken it out of the configuration. */
	config_suspend(&drive->config, "the drive has gone");
	while (fiber_spawn(destroy_wait, drive))
		fiber_sleep_wait(SPAWN_RETRY_US);
}

void drive_detach_wait(struct drive *drive)
{
	AUTO_FREE char *name = string_copy(drive->settings.name);

	drive_begin_detach_wait(drive);
	while ((drive = find(name)) && drive->ref.going)
		condition_wait(&drive_gone, WAIT_FOREVER);
}

static struct drive *create(const struct drive_settings *settings,
			    const struct nvme_transport *transport)
{
	struct drive *drive = zalloc(sizeof(*drive));

	drive->settings = *settings;
	drive->settings.name = string_copy(settings->name);
	drive->settings.trtype = transport->name;
	drive->settings.traddr = string_copy(settings->traddr);
	drive->settings.twins = json_object();
	json_object_update(drive->settings.twins, settings->twins);
	drive->options = drive_options_in_force();
	drive->pairs = zalloc(reactor_count() * sizeof(struct queue_pair *));
	list_init(&drive->disks);
	list_append(&drives, &drive->link);
	take_over_add(&drive->take_over, &drive_take_over_ops, settings->name);
	return drive;
}

static int open_wait(struct drive *drive, struct error *err)
{
	int status =
		drive_call_wait(drive, open_controller, drive, err) ?: keeper_start(drive, err);

	if (!status)
		status = disks_scan_wait(drive, true, err);
	if (!status && (drive->ref.going || bdev_is_stopping()))
		status = error_set(err, -ENODEV, "it has been removed");
	return status;
}

int drive_attach_wait(const struct drive_settings *settings, struct drive **attached,
		      struct error *err)
{
	const struct nvme_transport *transport = nvme_transport_find(settings->trtype, err);
	bool inherits = take_over_is_arriving();
	static struct error refusal;

	if (!transport)
		return err->code;
	/* A call that has failed is made again, and would find what is left of its drive. */
	if (inherits && refusal.code)
		return error_set(err, refusal.code, "%s", refusal.message);
	if (find(settings->name))
		return error_set(err, -EALREADY,
				 "an NVMe controller is named %s already, and only NVMe/TCP has "
				 "multipath; choose another name",
				 settings->name);

	struct drive *drive = create(settings, transport);

	ref_hold(&drive->ref);

	if (inherits ? drive_inherit_wait(drive, err) : open_wait(drive, err)) {
		ref_release(&drive->ref);
		error_prefix(err, "cannot attach %s", settings->name);
		/* A successor now ends as if killed, and must not shut down a drive that serves. */
		if (inherits)
			refusal = *err;
		else
			drive_detach_wait(drive);
		return err->code;
	}
	if (drive->pair_count < reactor_count())
		log_notice("NVMe controller %s has queues for %u of %u reactors; the others pass "
			   "their requests to those",
			   settings->name, drive->pair_count, reactor_count());
	drive->attached = true;
	config_add(&drive->config, &drive_kind, settings->name);
	*attached = drive;
	return 0;
}

json_t *drive_json_trid(const struct drive *drive)
{
	return json_pack("{ss ss}", "trtype", drive->settings.trtype, "traddr",
			 drive->info->link->address);
}

static void save(const struct config_object *object, json_t *calls)
{
	const struct drive *drive = container_of(object, struct drive, config);
	const struct drive_settings *settings = &drive->settings;
	json_t *params = json_pack("{ss}", "name", settings->name);

	json_object_update_new(params, drive_json_trid(drive));
	if (drive_is_remote(params))
		json_object_set_new(params, "traddr", rpc_json_path(drive->info->link->address));
	if (settings->num_io_queues)
		json_object_set_new(params, "num_io_queues", json_integer(settings->num_io_queues));
	if (settings->bounce_only)
		json_object_set_new(params, "bounce_only", json_true());
	if (json_object_size(settings->twins))
		json_object_set_new(params, "twins", json_copy(settings->twins));
	config_call(calls, "bdev_nvme_attach_controller", params);
}

bool drive_is_remote(const json_t *params)
{
	return strcasecmp(json_string_value(json_object_get(params, "trtype")) ?: "", "PCIe") != 0;
}

static void deleted(const char *name)
{
	bdev_settings_forget(name, 'n');
}

const struct config_kind drive_kind = {
	.name = "NVMe controller",
	.subsystem = "bdev",
	.stage = CONFIG_OBJECTS,
	.hands_over = true,
	.save = save,
	.deleted = deleted,
};

/* One that is still being attached may be waiting for a dead peer. Its own call takes it away. */
static struct drive *first_attached(bool going)
{
	struct drive *drive;

	list_for_each(drive, &drives, link)
		if (drive->attached && drive->ref.going == going)
			return drive;
	return NULL;
}

/* All at once, since each may take seconds to empty its cache. */
static void shutdown_wait(void)
{
	for (struct drive *drive; (drive = first_attached(false));)
		drive_begin_detach_wait(drive);
	while (first_attached(true))
		condition_wait(&drive_gone, WAIT_FOREVER);
}

static CONSTRUCTOR void add_module(void)
{
	static struct bdev_module module = {.shutdown_wait = shutdown_wait};

	bdev_module_add(&module);
}
