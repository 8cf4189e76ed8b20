/* The bdev_512e_* methods. */
#include "emulation.h"

#include <penstock/bdev_rpc.h>

#define SECTOR_BYTES 512

struct emulation {
	struct bdev_declaration declaration;
	char *name;
};

static const char *name_of(const struct bdev_declaration *declaration)
{
	return container_of(declaration, struct emulation, declaration)->name;
}

static json_t *parameters(const struct bdev_declaration *declaration)
{
	return json_pack("{ss ss}", "name", name_of(declaration), "base_bdev_name",
			 bdev_declaration_base_name(declaration));
}

void emulation_describe(const struct bdev *bdev, json_t *specific)
{
	json_object_set_new(specific, "512e",
			    parameters(emulated_disk_of(bdev)->declared.declaration));
}

static void save(const struct config_object *object, json_t *calls)
{
	config_call(calls, "bdev_512e_create", parameters(bdev_declaration_of(object)));
}

static const struct config_kind emulation_kind = {
	.name = "512e bdev",
	.subsystem = "bdev",
	.stage = CONFIG_PROVISIONS,
	.save = save,
	.hands_over = true,
};

static int build_wait(struct bdev_declaration *declaration, struct error *err)
{
	struct emulated_disk *disk =
		declared_bdev_create(declaration, sizeof(*disk), &emulation_ops);
	struct bdev *bdev = &disk->declared.bdev;

	disk->block_size = bdev->block_size;
	bdev->name = string_copy(name_of(declaration));
	bdev->product_name = "512e disk";
	bdev->block_size = SECTOR_BYTES;
	bdev->child_count = 1;
	bdev->piece_room = emulation_piece_room(disk->block_size);
	return declared_bdev_register_wait(&disk->declared, name_of(declaration), err);
}

static void destroy(struct bdev_declaration *declaration)
{
	struct emulation *emulation = container_of(declaration, struct emulation, declaration);

	free(emulation->name);
	free(emulation);
}

static const struct bdev_declaration_ops declaration_ops = {
	.user = "a 512e bdev",
	.build_wait = build_wait,
	.base_resized_wait = bdev_declaration_follow_size_wait,
	.kind = &emulation_kind,
	.only_name = name_of,
	.destroy = destroy,
};

struct create_args {
	const char *name, *base_bdev_name;
};

static int create_wait(const void *data, json_t **result, struct error *err)
{
	const struct create_args *args = data;

	if (bdev_check_name_is_free(args->name, err))
		return err->code;

	struct emulation *emulation = zalloc(sizeof(*emulation));

	emulation->name = string_copy(args->name);
	if (bdev_declare_wait(&emulation->declaration, &declaration_ops, args->base_bdev_name, err))
		return err->code;
	*result = json_string(args->name);
	return 0;
}

RPC_METHOD(
	bdev_512e_create, create_wait, struct create_args,
	RPC_RUNTIME | RPC_MAKES(emulation_kind, "name"),
	"Stacks a bdev with 512-byte sectors on one with larger blocks, now or when that appears, and returns its name.",
	RPC_REQUIRED(name, "The new bdev's name"), RPC_REQUIRED(base_bdev_name, "The base bdev"));

static int delete_wait(const void *data, json_t **result, struct error *err)
{
	(void)result;
	return bdev_declaration_delete_wait(&declaration_ops,
					    ((const struct bdev_name_args *)data)->name, err);
}

RPC_METHOD(bdev_512e_delete, delete_wait, struct bdev_name_args,
	   RPC_RUNTIME | RPC_GUARDED | RPC_DELETES(emulation_kind, "name"),
	   "Deletes a 512e bdev. Its data stays on its base.", RPC_REQUIRED(name, "The 512e bdev"));
