/* Passing a peer's memory to a successor, which maps the same files again. */
#include <penstock/guest_memory.h>
#include <penstock/take_over.h>

json_t *peer_mapping_save(const struct peer_mapping *mapping)
{
	return mapping ? json_pack("{so sI sI}", "fd", take_over_give_fd(mapping->fd), "offset",
				   (json_int_t)mapping->offset, "size", (json_int_t)mapping->size)
		       : json_null();
}

int peer_mapping_adopt(struct peer *peer, const json_t *state, struct peer_mapping **mapping,
		       struct error *err)
{
	if (!json_is_object(state))
		return 0;

	int fd = take_over_fd(json_object_get(state, "fd"));
	int rc = peer_map(peer, fd, take_over_number(state, "offset"),
			  take_over_number(state, "size"), mapping, err);

	close_fd(&fd);
	return rc;
}

json_t *guest_memory_save(const struct guest_memory *memory)
{
	json_t *regions = json_array();

	for (unsigned i = 0; i < memory->count; i++) {
		const struct guest_region *region = &memory->regions[i];
		json_t *saved = peer_mapping_save(region->mapping);

		json_object_update_new(saved,
				       json_pack("{sI sI}", "guest_address",
						 (json_int_t)region->guest_address, "user_address",
						 (json_int_t)region->user_address));
		json_array_append_new(regions, saved);
	}
	return json_pack("{so sb so}", "regions", regions, "logging", memory->logging, "log",
			 peer_mapping_save(memory->log));
}

int guest_memory_adopt(struct guest_memory *memory, const json_t *state, struct error *err)
{
	const json_t *saved;
	size_t i;

	json_array_foreach(json_object_get(state, "regions"), i, saved) {
		struct guest_region region = {
			.guest_address = take_over_number(saved, "guest_address"),
			.size = take_over_number(saved, "size"),
			.user_address = take_over_number(saved, "user_address"),
		};
		int fd = take_over_fd(json_object_get(saved, "fd"));
		int rc = guest_memory_add(memory, region, fd, take_over_number(saved, "offset"),
					  err);

		close_fd(&fd);
		if (rc)
			return rc;
	}
	memory->logging = json_is_true(json_object_get(state, "logging"));
	return peer_mapping_adopt(memory->peer, json_object_get(state, "log"), &memory->log, err);
}
