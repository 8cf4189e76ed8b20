/* A subsystem and its namespaces, which come, grow and go under running controllers. */
#include "internal.h"

#include <ctype.h>
#include <string.h>

#define FIELD_SIZE(field) sizeof(((struct nvme_identify_controller *)0)->field)

/* nqn.YYYY-MM.DOMAIN:NAME */
static bool is_nqn(const char *text)
{
	static const char form[] = "nqn.9999-99.";

	for (const char *want = form; *want; want++, text++)
		if (*want == '9' ? !isdigit((unsigned char)*text) : *text != *want)
			return false;

	const char *colon = strchr(text, ':');

	return colon && colon > text && colon[1];
}

static int check_text(const char *parameter, const char *text, size_t max, struct error *err)
{
	bool printable = true;

	for (const char *c = text; *c; c++)
		printable &= *c >= ' ' && *c <= '~';
	if (printable && strlen(text) <= max)
		return 0;
	return error_set(err, -EINVAL, "%s must be at most %zu printable ASCII characters",
			 parameter, max);
}

int nvmet_check_nqn(const char *what, const char *nqn, struct error *err)
{
	if (is_nqn(nqn) && strlen(nqn) <= NVME_NQN_MAX)
		return 0;
	return error_set(
		err, -EINVAL,
		"%s '%.230s' is not like nqn.2024-01.org.example:name, in at most %d bytes", what,
		nqn, NVME_NQN_MAX);
}

static int check_options(const struct nvmet_subsystem_options *options, struct error *err)
{
	assert(!options->max_namespaces == options->is_discovery);
	assert(options->max_namespaces <= NVMET_MAX_NAMESPACES);
	if (!options->is_discovery && nvmet_check_nqn("nqn", options->nqn, err))
		return -EINVAL;
	if (options->min_cntlid > options->max_cntlid)
		return error_set(err, -EINVAL, "min_cntlid must not be above max_cntlid");
	return check_text("serial_number", options->serial_number, FIELD_SIZE(sn), err)
		       ?: check_text("model_number", options->model_number, FIELD_SIZE(mn), err);
}

struct nvmet_subsystem *nvmet_subsystem_create(const struct nvmet_subsystem_options *options,
					       struct error *err)
{
	ASSERT_CONTROL_THREAD();
	if (check_options(options, err))
		return NULL;

	struct nvmet_subsystem *subsystem = zalloc(sizeof(*subsystem));

	subsystem->options = *options;
	subsystem->options.nqn = string_copy(options->nqn);
	subsystem->options.serial_number = string_copy(options->serial_number);
	subsystem->options.model_number = string_copy(options->model_number);
	subsystem->namespaces =
		zalloc(MAX(options->max_namespaces, 1) * sizeof(struct nvmet_namespace));
	list_init(&subsystem->controllers);
	take_over_add(&subsystem->part, &nvmet_subsystem_take_over, options->nqn);
	return subsystem;
}

static struct nvmet_subsystem *subsystem_of(struct ref *ref)
{
	return container_of(ref, struct nvmet_subsystem, ref);
}

static void unlock(struct ref *ref)
{
	struct nvmet_subsystem *subsystem = subsystem_of(ref);

	if (!ref_unlock(ref) || !ref->going)
		return;
	free((char *)subsystem->options.nqn);
	free((char *)subsystem->options.serial_number);
	free((char *)subsystem->options.model_number);
	free(subsystem->namespaces);
	free(subsystem);
}

struct nvmet_namespace *nvmet_namespace_find(const struct nvmet_subsystem *subsystem, uint32_t nsid)
{
	if (nsid - 1 >= subsystem->options.max_namespaces || !subsystem->namespaces[nsid - 1].desc)
		return NULL;
	return &subsystem->namespaces[nsid - 1];
}

struct nvmet_namespace *nvmet_namespace_after(const struct nvmet_subsystem *subsystem,
					      uint32_t nsid)
{
	for (uint32_t i = nsid; i < subsystem->options.max_namespaces; i++)
		if (subsystem->namespaces[i].desc)
			return &subsystem->namespaces[i];
	return NULL;
}

/* Every namespace that the operator has added, active or not. */
#define for_each_export(namespace, subsystem)                                             \
	for ((namespace) = (subsystem)->namespaces;                                       \
	     (namespace) < (subsystem)->namespaces + (subsystem)->options.max_namespaces; \
	     (namespace)++)                                                               \
		if ((namespace)->export)

bool nvmet_subsystem_is_complete(const struct nvmet_subsystem *subsystem)
{
	const struct nvmet_namespace *namespace;

	for_each_export(namespace, subsystem)
		if (bdev_export_is_awaited(namespace->export))
			return false;
	return true;
}

void nvmet_describe_missing(const struct nvmet_subsystem *subsystem, json_t *disks)
{
	const struct nvmet_namespace *namespace;

	for_each_export(namespace, subsystem)
		bdev_export_describe_missing(namespace->export, "nsid", disks);
}

void nvmet_update_queues_wait(struct nvmet_controller *controller, uint32_t gone_nsid,
			      struct list *leftovers)
{
	const struct nvmet_controller_ops *ops = controller->options.ops;

	if (ops->update_wait) {
		ops->update_wait(controller, gone_nsid, leftovers);
	} else {
		ops->halt_wait(controller);
		ops->run_wait(controller);
	}
}

void nvmet_set_ana_state_wait(struct nvmet_subsystem *subsystem, uint8_t *ana_states,
			      uint32_t group, uint8_t state)
{
	struct nvmet_controller *controller;

	ref_lock_wait(&subsystem->ref);
	if (group)
		ana_states[group - 1] = state;
	else
		memset(ana_states, state, subsystem->options.max_namespaces);
	subsystem->ana_changes++;
	list_for_each(controller, &subsystem->controllers, link) {
		if (controller->options.ana_states != ana_states)
			continue;
		nvmet_update_queues_wait(controller, 0, NULL);
		nvmet_event_raise(controller, NVMET_EVENT_ANA);
	}
	unlock(&subsystem->ref);
}

/* A namespace's disk. */

/* `leftovers` is for a `desc` of NULL. */
static void set_desc_wait(struct nvmet_subsystem *subsystem, uint32_t nsid, struct bdev_desc *desc,
			  struct list *leftovers)
{
	struct nvmet_controller *controller;

	subsystem->namespaces[nsid - 1].desc = desc;
	nvmet_note_swap(subsystem, nsid);
	subsystem->ana_changes++;
	list_for_each(controller, &subsystem->controllers, link)
		nvmet_update_queues_wait(controller, desc ? 0 : nsid, leftovers);
	nvmet_namespace_changed(subsystem, nsid);
}

/* A host takes two namespaces with one identifier for two paths to the same data. */
static int choose_ids(const struct nvmet_subsystem *subsystem, const struct bdev *bdev,
		      struct nvmet_namespace_ids *ids, struct error *err)
{
	static const uint8_t no_eui64[sizeof(ids->eui64)];
	const struct nvmet_namespace *other;

	if (uuid_is_null(ids->uuid))
		uuid_copy(ids->uuid, bdev->uuid);
	if (uuid_is_null(ids->nguid))
		uuid_copy(ids->nguid, ids->uuid);
	nvmet_for_each_namespace(other, subsystem)
		if (!uuid_compare(ids->uuid, other->ids.uuid) ||
		    !uuid_compare(ids->nguid, other->ids.nguid) ||
		    (memcmp(ids->eui64, no_eui64, sizeof(no_eui64)) != 0 &&
		     !memcmp(ids->eui64, other->ids.eui64, sizeof(no_eui64))))
			return error_set(err, -EEXIST,
					 "namespace %u has the same uuid, nguid or eui64",
					 other->ids.nsid);
	return 0;
}

static int report_completion(const struct nvmet_subsystem *subsystem, struct error *err)
{
	const struct nvmet_subsystem_options *options = &subsystem->options;

	return options->completed && !subsystem->ref.going
		       ? options->completed(options->config, err)
		       : 0;
}

static int plug_wait(struct bdev_export *export, struct error *err)
{
	struct nvmet_subsystem *subsystem = subsystem_of(export->options.owner);
	uint32_t nsid = export->options.number;

	if (choose_ids(subsystem, bdev_of(export->desc), &subsystem->namespaces[nsid - 1].ids,
		       err) ||
	    report_completion(subsystem, err))
		return err->code;
	set_desc_wait(subsystem, nsid, export->desc, NULL);
	return 0;
}

/* One of nvmet_flush_wait()'s. The descriptor stays open for it, and may outlast its subsystem. */
struct own_flush {
	const struct bdev_desc *desc;
	struct list link;
};

static struct list own_flushes = LIST_INIT(own_flushes);
static struct condition own_flush_ended;

static bool is_being_flushed(const struct bdev_desc *desc)
{
	const struct own_flush *flush;

	list_for_each(flush, &own_flushes, link)
		if (flush->desc == desc)
			return true;
	return false;
}

struct remains {
	struct bdev_desc *desc;
	struct list leftovers;
};

static void *unplug_wait(struct bdev_export *export)
{
	struct remains *remains = zalloc(sizeof(*remains));

	remains->desc = export->desc;
	list_init(&remains->leftovers);
	set_desc_wait(subsystem_of(export->options.owner), export->options.number, NULL,
		      &remains->leftovers);
	if (!list_is_empty(&remains->leftovers) || is_being_flushed(remains->desc))
		return remains;
	free(remains);
	return NULL;
}

static void drain_wait(void *arg)
{
	struct remains *remains = arg;
	struct nvmet_leftover *leftover;

	list_for_each_safe(leftover, &remains->leftovers, link) {
		bdev_drain_wait(remains->desc, leftover->reactor, &leftover->gate);
		free(leftover);
	}
	while (is_being_flushed(remains->desc))
		condition_wait(&own_flush_ended, WAIT_FOREVER);
	free(remains);
}

static void resized_wait(struct bdev_export *export)
{
	nvmet_namespace_changed(subsystem_of(export->options.owner), export->options.number);
}

static const struct bdev_export_ops namespace_ops = {
	.unlock = unlock,
	.plug_wait = plug_wait,
	.unplug_wait = unplug_wait,
	.drain_wait = drain_wait,
	.resized_wait = resized_wait,
};

/* Adding and removing. */

static void remove_and_unlock_wait(struct nvmet_subsystem *subsystem,
				   struct nvmet_namespace *namespace)
{
	struct bdev_export *export = namespace->export;
	struct error err;

	namespace->export = NULL;
	if (report_completion(subsystem, &err))
		log_error("subsystem %s: %s", subsystem->options.nqn, err.message);
	bdev_export_close_and_unlock_wait(export);
}

void nvmet_subsystem_destroy_wait(struct nvmet_subsystem *subsystem)
{
	struct nvmet_namespace *namespace;

	assert(list_is_empty(&subsystem->controllers));
	take_over_remove(&subsystem->part);
	ref_retire(&subsystem->ref);
	ref_lock_wait(&subsystem->ref);
	for_each_export(namespace, subsystem) {
		ref_hold(&subsystem->ref);
		remove_and_unlock_wait(subsystem, namespace);
		ref_lock_wait(&subsystem->ref);
		ref_release(&subsystem->ref);
	}
	unlock(&subsystem->ref);
}

/* The NSID of a namespace whose disk is missing is taken only if it is named, or is the last. */
static int choose_nsid(const struct nvmet_subsystem *subsystem, uint32_t *nsid, struct error *err)
{
	uint32_t max = subsystem->options.max_namespaces;

	if (*nsid > max)
		return error_set(err, -EINVAL, "nsid %u is above max_namespaces, which is %u",
				 *nsid, max);
	if (nvmet_namespace_find(subsystem, *nsid))
		return error_set(err, -EEXIST, "nsid %u is in use", *nsid);
	for (uint32_t i = 0; !*nsid && i < max; i++)
		if (!subsystem->namespaces[i].export)
			*nsid = i + 1;
	for (uint32_t i = 0; !*nsid && i < max; i++)
		if (subsystem->namespaces[i].export->waiter.gone)
			*nsid = i + 1;
	return *nsid ? 0 : error_set(err, -ENOSPC, "all of its %u namespaces are in use", max);
}

static int add_wait(struct nvmet_subsystem *subsystem, const char *bdev_name, json_t *identity,
		    struct nvmet_namespace_ids ids, bool shared, struct error *err)
{
	struct nvmet_namespace *slot;

	/* A script that makes a bdev again goes on to add it again, as SPDK needs. */
	for_each_export(slot, subsystem)
		if (!identity && (!ids.nsid || ids.nsid == slot->ids.nsid) &&
		    slot->export->options.exclusive != shared &&
		    bdev_export_takes_back(slot->export, bdev_name, NULL))
			return (int)slot->ids.nsid;
	if (choose_nsid(subsystem, &ids.nsid, err))
		return err->code;
	ids.ana_group = ids.ana_group ?: ids.nsid;
	if (subsystem->options.reports_ana && ids.ana_group > subsystem->options.max_namespaces)
		return error_set(err, -EINVAL, "anagrpid %u is above max_namespaces, which is %u",
				 ids.ana_group, subsystem->options.max_namespaces);
	slot = &subsystem->namespaces[ids.nsid - 1];

	AUTO_FREE char *user =
		string_printf("subsystem %s, namespace %u", subsystem->options.nqn, ids.nsid);
	struct bdev_export_options options = {
		.ops = &namespace_ops,
		.owner = &subsystem->ref,
		.number = ids.nsid,
		.user = user,
		.config = subsystem->options.config,
		.bdev_name = bdev_name,
		.identity = identity,
		.exclusive = !shared,
		.active = subsystem->writers,
	};
	struct nvmet_namespace_ids earlier = slot->ids;

	slot->ids = ids;

	int rc = bdev_export_open_wait(&options, &slot->export, err);

	if (rc)
		slot->ids = earlier;
	return rc ?: (int)ids.nsid;
}

int nvmet_namespace_add_wait(struct nvmet_subsystem *subsystem, const char *bdev_name,
			     json_t *identity, struct nvmet_namespace_ids ids, bool shared,
			     struct error *err)
{
	ref_lock_wait(&subsystem->ref);

	int rc = add_wait(subsystem, bdev_name, identity, ids, shared, err);

	unlock(&subsystem->ref);
	return rc;
}

int nvmet_namespace_remove_wait(struct nvmet_subsystem *subsystem, uint32_t nsid, struct error *err)
{
	ref_lock_wait(&subsystem->ref);
	if (nsid - 1 < subsystem->options.max_namespaces &&
	    subsystem->namespaces[nsid - 1].export) {
		int rc = bdev_export_guard_close(subsystem->namespaces[nsid - 1].export, err);

		if (rc)
			unlock(&subsystem->ref);
		else
			remove_and_unlock_wait(subsystem, &subsystem->namespaces[nsid - 1]);
		return rc;
	}
	unlock(&subsystem->ref);
	return error_set(err, -ENOENT, "it has no namespace %u", nsid);
}

int nvmet_guard_namespaces(const struct nvmet_subsystem *subsystem, struct error *err)
{
	const struct nvmet_namespace *namespace;

	for_each_export(namespace, subsystem)
		if (bdev_export_guard_close(namespace->export, err))
			return -EACCES;
	return 0;
}

/* For controllers. */

int nvmet_writer_join_wait(struct nvmet_controller *controller, struct error *err)
{
	struct nvmet_subsystem *subsystem = controller->subsystem;
	const struct nvmet_namespace *namespace;

	subsystem->writers++;
	for_each_export(namespace, subsystem) {
		int rc = bdev_export_activate_wait(namespace->export, err);

		if (rc) {
			nvmet_writer_leave_wait(controller);
			return rc;
		}
	}
	return 0;
}

static struct bdev_writer *writer_of(const struct nvmet_controller *controller,
				     const struct nvmet_namespace *namespace)
{
	return &controller->writers[namespace - controller->subsystem->namespaces];
}

void nvmet_writer_leave_wait(struct nvmet_controller *controller)
{
	struct nvmet_subsystem *subsystem = controller->subsystem;
	const struct nvmet_namespace *namespace;

	nvmet_for_each_namespace(namespace, subsystem)
		bdev_writer_leave(writer_of(controller, namespace), namespace->desc);
	if (--subsystem->writers)
		return;
	for_each_export(namespace, subsystem)
		bdev_export_deactivate_wait(namespace->export);
}

int nvmet_flush_wait(struct nvmet_controller *controller)
{
	const struct nvmet_namespace *namespace;
	int rc = 0;

	nvmet_for_each_namespace(namespace, controller->subsystem) {
		struct bdev_desc *desc = namespace->desc;
		struct own_flush flush = {.desc = desc};

		list_append(&own_flushes, &flush.link);
		ref_unlock(&controller->subsystem->ref);
		rc = bdev_io_wait(desc, BDEV_FLUSH, 0, NULL, 0, 0) ?: rc;
		if (bdev_writer_catch_up(writer_of(controller, namespace), desc))
			rc = -ENOTRECOVERABLE;
		list_remove(&flush.link);
		condition_broadcast(&own_flush_ended);
		ref_lock_wait(&controller->subsystem->ref);
	}
	return rc;
}
