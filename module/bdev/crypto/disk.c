/*
 * What the two kinds of encrypted bdev share on the control thread.
 *
 * Ciphertext cannot tell a wrong key from the right one, so two things keep a guest from noise. A
 * declaration keeps to the first key that it has, through restarts too. And the bdev's identity
 * follows from the key, so one that is declared anew with another key is another disk.
 */
#include "crypto.h"

#include <inttypes.h>
#include <penstock/log.h>
#include <string.h>
#include <sys/prctl.h>

#define KEY_CHECK_TEXT "penstock key check"

static const struct crypto_kind *kind_of(const struct bdev_declaration *declaration)
{
	return container_of(declaration->ops, struct crypto_kind, declaration);
}

const char *crypto_name(const struct bdev_declaration *declaration)
{
	return crypto_of(declaration)->name;
}

void crypto_describe(const struct bdev *bdev, json_t *specific)
{
	const struct bdev_declaration *declaration = crypto_disk_of(bdev)->declared.declaration;

	kind_of(declaration)->describe(crypto_of(declaration), specific);
}

void crypto_forbid_core_dumps(void)
{
	if (prctl(PR_GET_DUMPABLE) && !prctl(PR_SET_DUMPABLE, 0))
		log_notice("the daemon handles disks' keys, so it will leave no core dump");
}

json_t *crypto_give_key(const struct secret *key)
{
	return take_over_give_bytes(key->bytes, key->length);
}

struct secret *crypto_inherit_key(const json_t *value)
{
	size_t length;
	const void *bytes = take_over_bytes(value, &length);

	if (length != XTS_128_KEY_BYTES && length != XTS_256_KEY_BYTES)
		return NULL;
	crypto_forbid_core_dumps();
	return secret_new(bytes, length);
}

int crypto_init(struct crypto *crypto, const struct crypto_args *args, struct error *err)
{
	if (args->key_check && strlen(args->key_check) != FINGERPRINT_SIZE - 1)
		return error_set(err, RPC_INVALID_PARAMS,
				 "parameter 'key_check' must be as it was saved, or be left out");
	if (bdev_check_name_is_free(args->name, err))
		return err->code;
	if (args->key_check)
		memcpy(crypto->key_check, args->key_check, FINGERPRINT_SIZE);
	crypto->name = string_copy(args->name);
	crypto->unmaps = args->unmap;
	uuid_copy(crypto->uuid, args->uuid);
	return 0;
}

bool crypto_accepts(struct crypto *crypto, const struct secret *key)
{
	char check[FINGERPRINT_SIZE];

	cipher_fingerprint(key, KEY_CHECK_TEXT, strlen(KEY_CHECK_TEXT), check);
	if (!*crypto->key_check)
		memcpy(crypto->key_check, check, sizeof(check));
	return !strcmp(crypto->key_check, check);
}

static uint64_t size_on(const struct bdev_desc *base, const struct crypto_layout *layout)
{
	uint64_t size = bdev_shape(bdev_of(base)).size;

	return round_down(size - MIN(size, layout->data_offset), layout->block_size);
}

static int check_fit(const struct bdev_desc *base, const struct crypto_layout *layout,
		     struct error *err)
{
	uint32_t base_block_size = bdev_shape(bdev_of(base)).block_size;

	if ((layout->block_size | layout->data_offset) % base_block_size)
		return error_set(
			err, -EINVAL,
			"the data is encrypted in blocks of %u bytes, and its own have %u; put bdev_512e_create in between",
			layout->block_size, base_block_size);
	if (!size_on(base, layout))
		return error_set(err, -EINVAL, "it has no room for a block at byte %" PRIu64,
				 layout->data_offset);
	return 0;
}

int crypto_register_wait(struct crypto *crypto, const struct secret *key,
			 const struct crypto_layout *layout, struct error *err)
{
	struct bdev_declaration *declaration = &crypto->declaration;

	if (check_fit(declaration->base, layout, err))
		return err->code;

	struct secret *copy = secret_new(key->bytes, key->length);

	if (!copy)
		return error_set(err, -ENOMEM, "there is no memory for its key");

	struct crypto_disk *disk = declared_bdev_create(declaration, sizeof(*disk), &crypto_ops);
	struct bdev *bdev = &disk->declared.bdev;
	AUTO_FREE char *seed = string_printf("%s %d %u %" PRIu64, crypto->key_check, layout->tweak,
					     layout->block_size, layout->data_offset);

	disk->key = copy;
	disk->layout = *layout;
	bdev->name = string_copy(crypto->name);
	bdev->product_name = kind_of(declaration)->product_name;
	bdev->size = size_on(declaration->base, layout);
	bdev->block_size = layout->block_size;
	bdev->child_count = 1;
	bdev->native_ops &= ~(BIT(BDEV_WRITE_ZEROES) | (crypto->unmaps ? 0 : BIT(BDEV_UNMAP)));
	uuid_copy(bdev->uuid, crypto->uuid);

	int rc = declared_bdev_register_wait(&disk->declared, seed, err);

	if (rc)
		secret_free(copy);
	return rc;
}

void crypto_follow_size_wait(struct bdev_declaration *declaration)
{
	struct crypto_disk *disk =
		list_first(&declaration->bdevs, struct crypto_disk, declared.link);
	struct error err;

	if (disk &&
	    bdev_resize_wait(&disk->declared.bdev, size_on(declaration->base, &disk->layout), &err))
		log_error("%s", err.message);
}

void crypto_save(const struct crypto *crypto, const char *method, json_t *params,
		 const char *lacking, json_t *calls)
{
	json_t *all = json_pack("{ss ss so* so* ss*}", "base_bdev_name",
				bdev_declaration_base_name(&crypto->declaration), "name",
				crypto->name, "unmap", crypto->unmaps ? NULL : json_false(), "uuid",
				uuid_is_null(crypto->uuid) ? NULL : rpc_json_uuid(crypto->uuid),
				"key_check", *crypto->key_check ? crypto->key_check : NULL);

	json_object_update_new(all, params);
	config_waiting_call(calls, method, all, crypto->declaration.waiter.obstacle ?: lacking);
}
