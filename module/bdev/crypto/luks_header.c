/*
 * libcryptsetup works only on a file, and a base may be one that nobody else can reach. So it is
 * given a sparse file in memory that is as long as the base, and the header is copied in or out.
 */
#include "luks.h"

#include <endian.h>
#include <inttypes.h>
#include <libcryptsetup.h>
#include <penstock/bdev_guard.h>
#include <penstock/env.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SECTOR_BYTES 512
#define CHUNK_BYTES MiB
#define MAX_PASSPHRASE_BYTES (8 * MiB) /* as cryptsetup has it */

/* The largest that LUKS2 allows: both copies of the metadata, and those with the key slots. */
#define MAX_METADATA_BYTES (8 * MiB)
#define MAX_HEADER_BYTES (MAX_METADATA_BYTES + 128 * MiB)

#define NEW_HEADER_BYTES (16 * MiB) /* the most that one of ours takes */
#define LUKS1_DIGEST_ITERATIONS_AT 164

/* A derivation cannot be interrupted, so one that would take many minutes is not begun. */
#define MAX_PBKDF2_ITERATIONS 500000000
#define MAX_ARGON2_KIB_PASSES (256 * MiB) /* 256 passes over a GiB */
#define MAX_ARGON2_KIB (4 * GiB / KiB)	  /* the most that cryptsetup sets */
#define MAX_ARGON2_THREADS 16

/* Each derivation may take a GiB of memory, and several cores. */
static struct mutex derivation_turn;

/* The library sets up and ends global state, with no lock, as devices come and go. */
static struct mutex device_turn;

/* A copy takes megabytes, so only a few wait for their derivations. */
#define MAX_UNLOCKINGS 4
static unsigned unlockings;
static struct condition unlocking_ended;

struct header {
	struct bdev_desc *base;
	uint64_t base_size, copied_bytes;
	int fd;
	char *chunk;
	struct crypt_device *device;
	char complaint[160]; /* the library's last */

	/* A derivation holds it too, and has its own copies, since a stop does not wait for one. */
	struct ref ref;
	struct activity activity;
	struct condition derived;
	int (*derive)(void *header);
	int result; /* -EINPROGRESS until then */
	struct luks_format format;
	struct secret *passphrase;
	struct secret *key;
	uint64_t memory_kib; /* the most that a derivation takes */
};

int luks_read_passphrase_wait(const char *path, struct secret **passphrase, struct error *err)
{
	crypto_forbid_core_dumps();
	return secret_read_file_wait(path, MAX_PASSPHRASE_BYTES, passphrase, err);
}

/* The copy. */

static void note_complaint(int level, const char *message, void *arg)
{
	struct header *header = arg;

	if (header && level == CRYPT_LOG_ERROR)
		snprintf(header->complaint, sizeof(header->complaint), "%.*s",
			 (int)strcspn(message, "\n"), message);
}

static const char *complaint(const struct header *header, int rc)
{
	return *header->complaint ? header->complaint : strerror(-rc);
}

static CONSTRUCTOR void prepare_library(void)
{
	crypt_set_log_callback(NULL, note_complaint, NULL);
	crypt_metadata_locking(NULL, false); /* the file is ours alone */
}

static int open_file(void *arg)
{
	struct header *header = arg;

	header->fd = memfd_create("luks", MFD_CLOEXEC);
	if (header->fd < 0 || ftruncate(header->fd, header->base_size))
		return -errno;

	AUTO_FREE char *path = string_printf("/proc/self/fd/%d", header->fd);
	int rc = crypt_init(&header->device, path);

	if (rc)
		return rc;
	crypt_set_log_callback(header->device, note_complaint, header);
	return crypt_set_pbkdf_type(header->device, NULL); /* which starts the library's ciphers */
}

static void header_release_wait(struct header *header)
{
	if (!ref_release(&header->ref))
		return;
	mutex_lock_wait(&device_turn);
	crypt_free(header->device);
	mutex_unlock(&device_turn);
	close_fd(&header->fd);
	lazy_unmap(header->chunk, CHUNK_BYTES);
	secret_free(header->passphrase);
	secret_free(header->key);
	free(header);
}

static struct header *header_open_wait(struct bdev_desc *base, const struct secret *passphrase,
				       struct error *err)
{
	struct header *header = zalloc(sizeof(*header));

	*header = (struct header){.base = base,
				  .base_size = bdev_shape(bdev_of(base)).size,
				  .fd = -1,
				  .chunk = lazy_map(CHUNK_BYTES),
				  .passphrase = secret_new(passphrase->bytes, passphrase->length)};
	ref_hold(&header->ref);
	mutex_lock_wait(&device_turn);

	int rc = header->chunk && header->passphrase ? blocking_call_wait(open_file, header)
						     : -ENOMEM;

	mutex_unlock(&device_turn);
	if (!rc)
		return header;
	error_set(err, rc, "cannot make a copy of a LUKS header: %s", strerror(-rc));
	header_release_wait(header);
	return NULL;
}

static int transfer_wait(struct header *header, enum bdev_op op, uint64_t offset, uint64_t length,
			 struct error *err)
{
	int rc = bdev_io_wait(header->base, op, 0, header->chunk, offset, length);

	return rc ? error_set(err, rc, "cannot %s it at byte %" PRIu64 ": %s",
			      op == BDEV_READ ? "read" : "write", offset, strerror(-rc))
		  : 0;
}

static int copy_in_wait(struct header *header, uint64_t end, struct error *err)
{
	while (header->copied_bytes < MIN(end, header->base_size)) {
		uint64_t offset = header->copied_bytes;
		ssize_t length = MIN(header->base_size - offset, CHUNK_BYTES);

		if (transfer_wait(header, BDEV_READ, offset, length, err))
			return err->code;
		if (pwrite(header->fd, header->chunk, length, offset) != length)
			return error_set(err, -ENOMEM, "there is no memory for its header");
		header->copied_bytes += length;
	}
	return 0;
}

/* Flushes what it has written. */
static int copy_out_wait(struct header *header, uint64_t offset, uint64_t end, struct error *err)
{
	for (ssize_t length; offset < end; offset += length) {
		length = MIN(end - offset, CHUNK_BYTES);
		if (pread(header->fd, header->chunk, length, offset) != length)
			return error_set(err, -EIO, "the new header is cut short");
		if (transfer_wait(header, BDEV_WRITE, offset, length, err))
			return err->code;
	}

	int rc = bdev_io_wait(header->base, BDEV_FLUSH, 0, NULL, 0, 0);

	return rc ? error_set(err, rc, "cannot flush it: %s", strerror(-rc)) : 0;
}

static void derive_in_turn_wait(void *arg)
{
	struct header *header = arg;

	mutex_lock_wait(&derivation_turn);
	header->result =
		bdev_is_stopping() ? -ECANCELED : blocking_call_wait(header->derive, header);
	mutex_unlock(&derivation_turn);
	condition_broadcast(&header->derived);
	activity_end(&header->activity);
	header_release_wait(header);
}

/* `what` begins an error's message. After -ECANCELED, the helper may still be using the header. */
static int derive_wait(int (*derive)(void *header), struct header *header, const char *what,
		       struct error *err)
{
	header->derive = derive;
	header->result = -EINPROGRESS;
	if (fiber_spawn(derive_in_turn_wait, header))
		return error_set(err, -ENOMEM, "there is no memory to derive a key");
	ref_hold(&header->ref);
	activity_begin(&header->activity, "the derivation of a LUKS key", NULL);
	while (header->result == -EINPROGRESS)
		if (rpc_condition_wait(&header->derived, WAIT_FOREVER) == -ECANCELED)
			return error_set(err, -ECANCELED, "the daemon is stopping");
	if (header->result)
		error_set(err, header->result, "%s: %s", what, complaint(header, header->result));
	return header->result;
}

/* For the helper. The library would take more than there is, and have the daemon killed. */
static int check_memory(struct header *header)
{
	if (!header->memory_kib || env_can_spare(header->memory_kib * KiB))
		return 0;
	snprintf(header->complaint, sizeof(header->complaint),
		 "Argon2 needs %" PRIu64 " MiB of memory, which is more than the daemon can spare",
		 div_round_up(header->memory_kib, KiB));
	return -ENOMEM;
}

/* As a share of the most that is begun. */
static double cost_of(const struct crypt_pbkdf_type *pbkdf)
{
	double iterations = pbkdf->iterations;

	return MAX(iterations / MAX_PBKDF2_ITERATIONS,
		   iterations * pbkdf->max_memory_kb / MAX_ARGON2_KIB_PASSES);
}

static uint64_t data_offset(const struct header *header)
{
	return MIN(crypt_get_data_offset(header->device), UINT64_MAX / SECTOR_BYTES) * SECTOR_BYTES;
}

/* Unlocking. */

static int load(void *arg)
{
	return crypt_load(((struct header *)arg)->device, CRYPT_LUKS, NULL);
}

static bool is_luks2(const struct header *header)
{
	return !strcmp(crypt_get_type(header->device), CRYPT_LUKS2);
}

/* Of LUKS2; or NULL. */
static json_t *metadata_of(const struct header *header)
{
	const char *text;

	return crypt_dump_json(header->device, &text, 0) ? NULL : json_loads(text, 0, NULL);
}

/* Whether all of the rest of the base is data, with nothing but the cipher in the way. */
static bool is_plain_luks2(const struct header *header)
{
	uint32_t requirements;

	if (crypt_persistent_flags_get(header->device, CRYPT_FLAGS_REQUIREMENTS, &requirements) ||
	    requirements)
		return false;

	json_auto_t *metadata = metadata_of(header);
	json_t *segments = json_object_get(metadata, "segments"), *integrity = NULL;
	const char *type, *size, *tweak;

	return json_object_size(segments) == 1 &&
	       !json_unpack(segments, "{s{ss ss ss s?o}}", "0", "type", &type, "size", &size,
			    "iv_tweak", &tweak, "integrity", &integrity) &&
	       !strcmp(type, "crypt") && !strcmp(size, "dynamic") && !strcmp(tweak, "0") &&
	       !integrity;
}

static int check_format(const struct header *header, struct error *err)
{
	const char *cipher = crypt_get_cipher(header->device) ?: "";
	const char *mode = crypt_get_cipher_mode(header->device) ?: "";
	int key_bytes = crypt_get_volume_key_size(header->device);

	if (is_luks2(header) && !is_plain_luks2(header))
		return error_set(
			err, -EMEDIUMTYPE,
			"its LUKS header asks for integrity, a fixed size or the end of a reencryption, which only cryptsetup can give");
	if (strcmp(cipher, "aes") != 0 || strcmp(mode, "xts-plain64") != 0)
		return error_set(
			err, -EMEDIUMTYPE,
			"its cipher, %.32s-%.32s, is not supported; have cryptsetup reencrypt it with aes-xts-plain64",
			cipher, mode);
	if (key_bytes != XTS_128_KEY_BYTES && key_bytes != XTS_256_KEY_BYTES)
		return error_set(err, -EMEDIUMTYPE,
				 "its LUKS header has no key of 256 or 512 bits");
	return 0;
}

/* Of checking the key that one slot gives. The library has no call that tells it. */
static double digest_cost(const struct header *header)
{
	uint32_t field;

	if (!is_luks2(header))
		return pread(header->fd, &field, sizeof(field), LUKS1_DIGEST_ITERATIONS_AT) < 0
			       ? 1
			       : (double)be32toh(field) / MAX_PBKDF2_ITERATIONS;

	json_auto_t *metadata = metadata_of(header);
	uint32_t most = 0;
	const char *id;
	json_t *digest;

	json_object_foreach(json_object_get(metadata, "digests"), id, digest) {
		json_t *given = json_object_get(digest, "iterations");
		uint64_t count = json_is_integer(given) ? json_integer_value(given) : -1;

		most = MAX(most, MIN(count, UINT32_MAX));
	}
	return (double)most / MAX_PBKDF2_ITERATIONS;
}

/* Gives the end of the last slot. For another cipher, the library would set up a kernel device. */
static int check_slots(struct header *header, uint64_t *end, struct error *err)
{
	struct crypt_device *device = header->device;
	double cost = 0, each_digest = digest_cost(header);

	*end = 0;
	for (int slot = 0; slot < crypt_keyslot_max(crypt_get_type(device)); slot++) {
		struct crypt_pbkdf_type pbkdf = {0};
		uint64_t offset, length;
		size_t key_bytes = 0;

		if (crypt_keyslot_status(device, slot) == CRYPT_SLOT_INACTIVE)
			continue;

		const char *cipher = crypt_keyslot_get_encryption(device, slot, &key_bytes) ?: "";

		if (strcmp(cipher, "aes-xts-plain64") != 0 || key_bytes > XTS_256_KEY_BYTES ||
		    crypt_keyslot_area(device, slot, &offset, &length) ||
		    !range_fits(offset, length, MAX_HEADER_BYTES) ||
		    crypt_keyslot_get_pbkdf(device, slot, &pbkdf))
			return error_set(
				err, -EMEDIUMTYPE,
				"its key slot %d is damaged, or has another cipher than aes-xts-plain64; change that with cryptsetup",
				slot);
		if (pbkdf.max_memory_kb > MAX_ARGON2_KIB ||
		    pbkdf.parallel_threads > MAX_ARGON2_THREADS)
			return error_set(
				err, -EMEDIUMTYPE,
				"its key slot %d asks for over 4 GiB of memory or over %d threads; change that with cryptsetup",
				slot, MAX_ARGON2_THREADS);
		cost += cost_of(&pbkdf) + each_digest;
		header->memory_kib = MAX(header->memory_kib, pbkdf.max_memory_kb);
		*end = MAX(*end, offset + length);
	}
	if (cost > 1)
		return error_set(
			err, -EMEDIUMTYPE,
			"its key slots would take many minutes to try; remove some, or lower their costs, with cryptsetup");
	return 0;
}

/* With a detached header, a guest's writes would land on the key slots. */
static int check_data_offset(const struct header *header, uint64_t slots_end, struct error *err)
{
	uint64_t metadata_bytes = 0, slots_bytes = 0;

	crypt_get_metadata_size(header->device, &metadata_bytes, &slots_bytes);
	if (data_offset(header) <
	    MAX(slots_end, (is_luks2(header) ? 2 : 1) * metadata_bytes + slots_bytes))
		return error_set(err, -EMEDIUMTYPE,
				 "it holds a detached LUKS header, whose data lies elsewhere");
	return 0;
}

static int get_key_with(struct header *header, const struct secret *passphrase)
{
	size_t length = header->key->length;
	int slot =
		crypt_volume_key_get(header->device, CRYPT_ANY_SLOT, (char *)header->key->bytes,
				     &length, (const char *)passphrase->bytes, passphrase->length);

	return MIN(slot, 0);
}

/* As cryptsetup's --key-file takes it, and then as it would have been typed. */
static int get_key(void *arg)
{
	struct header *header = arg;
	const struct secret *whole = header->passphrase;
	AUTO_SECRET struct secret *typed = secret_new(whole->bytes, whole->length);

	header->key = secret_new(NULL, crypt_get_volume_key_size(header->device));
	if (!typed || !header->key)
		return -ENOMEM;
	secret_trim(typed);

	int rc = check_memory(header) ?: get_key_with(header, whole);

	return rc == -EPERM && typed->length != whole->length ? get_key_with(header, typed) : rc;
}

static int unlock_wait(struct header *header, struct error *err)
{
	uint64_t slots_end;

	if (copy_in_wait(header, MAX_METADATA_BYTES, err))
		return err->code;
	if (blocking_call_wait(load, header))
		return error_set(
			err, -EMEDIUMTYPE,
			"it has no sound LUKS header; restore a damaged one with cryptsetup, or give a new disk to bdev_luks_format");
	if (check_format(header, err) || check_slots(header, &slots_end, err) ||
	    check_data_offset(header, slots_end, err) || copy_in_wait(header, slots_end, err))
		return err->code;

	int rc = derive_wait(get_key, header, "cannot open its key slots", err);

	if (rc == -EPERM)
		return error_set(err, -EKEYREJECTED, "the passphrase opens none of its key slots");
	if (rc && rc != -ENOMEM && rc != -ECANCELED)
		return err->code = -EMEDIUMTYPE;
	return rc;
}

static int copy_and_unlock_wait(struct bdev_desc *base, const struct secret *passphrase,
				struct luks_volume *volume, struct secret **key, struct error *err)
{
	struct header *header = header_open_wait(base, passphrase, err);

	if (!header)
		return err->code;

	int rc = unlock_wait(header, err);

	if (!rc) {
		*volume = (struct luks_volume){
			.version = is_luks2(header) ? 2 : 1,
			.layout = {data_offset(header), crypt_get_sector_size(header->device),
				   TWEAK_PLAIN64},
		};
		uuid_parse(crypt_get_uuid(header->device) ?: "", volume->uuid);
		*key = header->key;
		header->key = NULL;
	}
	header_release_wait(header);
	return rc;
}

int luks_unlock_wait(struct bdev_desc *base, const struct secret *passphrase,
		     struct luks_volume *volume, struct secret **key, struct error *err)
{
	while (unlockings == MAX_UNLOCKINGS)
		if (rpc_condition_wait(&unlocking_ended, WAIT_FOREVER) == -ECANCELED)
			return error_set(err, -ECANCELED, "the daemon is stopping");
	unlockings++;

	int rc = copy_and_unlock_wait(base, passphrase, volume, key, err);

	unlockings--;
	condition_broadcast(&unlocking_ended);
	return rc;
}

/* Formatting. */

static int choose_pbkdf(struct header *header, const char *type)
{
	const struct luks_format *format = &header->format;
	const struct crypt_pbkdf_type *usual = *format->pbkdf
						       ? crypt_get_pbkdf_type_params(format->pbkdf)
						       : crypt_get_pbkdf_default(type);

	if (!usual)
		return -EINVAL;

	struct crypt_pbkdf_type pbkdf = *usual;

	pbkdf.time_ms = format->time_ms ?: pbkdf.time_ms;
	pbkdf.max_memory_kb = format->memory_kib ?: pbkdf.max_memory_kb;
	if (format->iterations) {
		pbkdf.iterations = format->iterations;
		pbkdf.flags |= CRYPT_PBKDF_NO_BENCHMARK;
	}
	/* The rest is left for the digest, and for slots that are added later. */
	if (cost_of(&pbkdf) > 0.5) {
		note_complaint(CRYPT_LOG_ERROR,
			       "it would take many minutes to open; lower the costs", header);
		return -EINVAL;
	}

	int rc = crypt_set_pbkdf_type(header->device, &pbkdf);

	if (rc)
		return rc;
	header->memory_kib = crypt_get_pbkdf_type(header->device)->max_memory_kb;
	return check_memory(header);
}

static int make(void *arg)
{
	struct header *header = arg;
	const struct luks_format *format = &header->format;
	const char *type = format->version == 2 ? CRYPT_LUKS2 : CRYPT_LUKS1;
	struct crypt_params_luks2 luks2 = {.sector_size = format->block_size};
	struct crypt_params_luks1 luks1 = {.hash = "sha256"};
	int rc = choose_pbkdf(header, type);

	if (!rc)
		rc = crypt_format(header->device, type, "aes", "xts-plain64", NULL, NULL,
				  format->key_bytes,
				  format->version == 2 ? (void *)&luks2 : (void *)&luks1);
	if (!rc)
		rc = crypt_keyslot_add_by_volume_key(header->device, CRYPT_ANY_SLOT, NULL, 0,
						     (const char *)header->passphrase->bytes,
						     header->passphrase->length);
	return MIN(rc, 0);
}

static int guard_contents_wait(struct header *header, struct error *err)
{
	uint64_t end = MIN(header->base_size, NEW_HEADER_BYTES);

	if (bdev_guard_overwrite_wait(header->base, BDEV_ANY_DATA, err))
		return err->code;
	for (uint64_t offset = 0; offset < end; offset += CHUNK_BYTES) {
		uint64_t length = MIN(end - offset, CHUNK_BYTES);

		if (transfer_wait(header, BDEV_READ, offset, length, err))
			return err->code;
		if (!bytes_are_zero(header->chunk, length))
			return guard_check(err, "it holds data, which would be overwritten");
	}
	return 0;
}

static int format_wait(struct header *header, struct error *err)
{
	if (guard_contents_wait(header, err) ||
	    derive_wait(make, header, "libcryptsetup refuses", err))
		return err->code;

	uint64_t end = data_offset(header), slot_start, slot_length;

	if (crypt_keyslot_area(header->device, 0, &slot_start, &slot_length))
		return error_set(err, -EINVAL, "libcryptsetup has made no key slot");
	if (end >= header->base_size)
		return error_set(err, -ENOSPC,
				 "it must be larger than the header's %" PRIu64 " MiB",
				 div_round_up(end, MiB));
	/* So no power cut leaves a header that can be found, and whose key slot is not there. */
	return copy_out_wait(header, slot_start, end, err)
		       ?: copy_out_wait(header, 0, slot_start, err);
}

int luks_format_wait(struct bdev_desc *base, const struct luks_format *format,
		     const struct secret *passphrase, uuid_t uuid, struct error *err)
{
	struct header *header = header_open_wait(base, passphrase, err);

	if (!header)
		return err->code;
	header->format = *format;

	int rc = format_wait(header, err);

	if (!rc)
		uuid_parse(crypt_get_uuid(header->device), uuid);
	header_release_wait(header);
	return rc;
}
