/*
 * An encrypted bdev on a reactor. The base only ever sees a piece's own buffer, and the cipher is
 * what copies between that and the guest's. So a guest's buffer is read once and never holds
 * ciphertext, and the legs of a mirror below all get the same bytes.
 *
 * A RAM disk would copy that buffer on the same core, so there the cipher reads the disk itself,
 * and each stretch that it encrypts is copied to the disk while it is still in the cache.
 */
#include "crypto.h"

#include <penstock/bdev_piece.h>
#include <penstock/guest_memory.h>
#include <string.h>

/* Shorter requests gain more from a RAM disk's batches than they lose to its copy. */
#define LEAST_REACHED_BYTES (16 * KiB)
#define PREFETCH_BYTES (4 * KiB)

struct crypto_channel {
	struct bdev_channel base;
	const struct bdev_desc *lower;
	uint64_t data_offset;
	struct cipher cipher;
};

static struct crypto_channel *channel_of(struct bdev_channel *base)
{
	return container_of(base, struct crypto_channel, base);
}

/*
 * The library keeps tweaks, and on some processors masked plaintext, in its output as it works. So
 * that is never a RAM disk, which other reactors may be reading or writing.
 */
static void encrypt_to(const struct bdev_piece *piece, char *ciphertext, size_t done,
		       const char *plain, size_t length)
{
	char *own = piece->buffer, *output = ciphertext == own + done ? ciphertext : own;

	cipher_run(&channel_of(piece->channel)->cipher, ENCRYPT, piece->offset + done, output,
		   plain, length);
	if (output != ciphertext)
		memcpy(ciphertext, output, length);
}

/* A block that lies in several segments is put together in the piece's buffer. */
static void run_on_split_block(const struct bdev_piece *piece, enum direction direction,
			       char *ciphertext, size_t done)
{
	const struct cipher *cipher = &channel_of(piece->channel)->cipher;
	const struct bdev_io *parent = piece->parent;
	char *plain = (char *)piece->buffer + done;
	size_t skip = piece->skip + done, size = cipher->block_size;

	if (direction == ENCRYPT) {
		iov_gather(parent->iov, parent->iov_count, skip, plain, size);
		encrypt_to(piece, ciphertext, done, plain, size);
	} else {
		cipher_run(cipher, DECRYPT, piece->offset + done, plain, ciphertext, size);
		iov_scatter(parent->iov, parent->iov_count, skip, plain, size);
	}
}

/*
 * Encrypts from the parent's buffers into `ciphertext`, or decrypts the other way. That is the
 * piece's buffer, or else a RAM disk, whose next stretch is fetched while one is worked on.
 */
static void run_cipher(const struct bdev_piece *piece, enum direction direction, char *ciphertext)
{
	const struct cipher *cipher = &channel_of(piece->channel)->cipher;
	const struct iovec *iov = piece->parent->iov;
	bool is_cold = ciphertext != piece->buffer;
	size_t stretch = is_cold ? MAX(PREFETCH_BYTES, cipher->block_size) : piece->length;
	size_t skip = piece->skip, length;

	for (size_t done = 0; done < piece->length; done += length, skip += length) {
		for (; skip >= iov->iov_len; iov++)
			skip -= iov->iov_len;

		char *ours = ciphertext + done, *theirs = (char *)iov->iov_base + skip;

		length = MIN(iov->iov_len - skip, MIN(piece->length - done, stretch)) &
			 -(size_t)cipher->block_size;
		if (is_cold && length &&
		    piece->skip + done + stretch + length <= piece->parent->length)
			for (size_t at = 0; at < length; at += CACHE_LINE)
				__builtin_prefetch(ours + stretch + at, 0, 2);
		if (unlikely(!length)) {
			length = cipher->block_size;
			run_on_split_block(piece, direction, ours, done);
		} else if (direction == ENCRYPT) {
			encrypt_to(piece, ours, done, theirs, length);
		} else {
			cipher_run(cipher, DECRYPT, piece->offset + done, theirs, ours, length);
		}
	}
}

static void decrypt_what_was_read(struct bdev_piece *piece)
{
	int status = bdev_children_status(piece);

	if (!status)
		run_cipher(piece, DECRYPT, piece->buffer);
	bdev_piece_end(piece, status);
}

/* Returns whether it has ended the piece. */
static bool run_on_memory(struct bdev_piece *piece)
{
	const struct crypto_channel *channel = channel_of(piece->channel);
	const struct bdev_io *parent = piece->parent;
	struct bdev_channel *lower = bdev_channel(channel->lower);
	bool writes = parent->op == BDEV_WRITE;

	if (parent->length < LEAST_REACHED_BYTES || parent->flags || !lower->bdev->ops->memory ||
	    (writes &&
	     peer_buffers_check(parent->iov, parent->iov_count, piece->skip, piece->length)))
		return false;

	char *memory =
		bdev_reach(lower, parent->op, channel->data_offset + piece->offset, piece->length);

	if (!memory)
		return false;
	run_cipher(piece, writes ? ENCRYPT : DECRYPT, memory);
	bdev_piece_end(piece,
		       writes && peer_buffers_are_lost(parent->iov, parent->iov_count) ? -EIO : 0);
	return true;
}

static void start_piece(struct bdev_piece *piece)
{
	const struct crypto_channel *channel = channel_of(piece->channel);
	const struct bdev_io *parent = piece->parent;
	bool reads = parent->op == BDEV_READ;

	if (run_on_memory(piece))
		return;
	if (!reads) {
		run_cipher(piece, ENCRYPT, piece->buffer);
		if (peer_buffers_are_lost(parent->iov, parent->iov_count)) {
			bdev_piece_end(piece, -EIO);
			return;
		}
	}

	struct bdev_io *io = bdev_child_prepare(piece, 0, channel->lower);

	io->offset += channel->data_offset;
	io->flags &= ~BDEV_IO_MAY_UNMAP; /* of write zeroes, which has become this write */
	bdev_children_submit(piece, reads ? decrypt_what_was_read : bdev_piece_end_as_children);
}

static void submit(struct bdev_channel *base, struct bdev_io *io)
{
	const struct crypto_channel *channel = channel_of(base);

	if (likely(io->op == BDEV_READ || io->op == BDEV_WRITE)) {
		bdev_make_pieces(base, io, 0, BDEV_PIECE_UNFILLED);
		return;
	}
	assert(io->op == BDEV_FLUSH || io->op == BDEV_UNMAP);
	if (io->op == BDEV_UNMAP)
		io->offset += channel->data_offset;
	bdev_forward(bdev_channel(channel->lower), io);
}

static void close_wait(struct bdev *bdev)
{
	struct crypto_disk *disk = crypto_disk_of(bdev);

	for (unsigned i = 0; i < reactor_count(); i++)
		cipher_close(&disk->ciphers[i]);
	free(disk->ciphers);
}

static int open_wait(struct bdev *bdev, struct error *err)
{
	struct crypto_disk *disk = crypto_disk_of(bdev);
	int rc = 0;

	disk->ciphers = zalloc(reactor_count() * sizeof(*disk->ciphers));
	for (unsigned i = 0; i < reactor_count() && !rc; i++) {
		disk->ciphers[i].block_size = disk->layout.block_size;
		disk->ciphers[i].tweak = disk->layout.tweak;
		rc = cipher_open(&disk->ciphers[i], disk->key, err);
	}
	if (rc)
		close_wait(bdev);
	return rc;
}

static void channel_start(struct bdev_channel *base)
{
	struct crypto_channel *channel = channel_of(base);
	const struct crypto_disk *disk = crypto_disk_of(base->bdev);

	channel->lower = declared_bdev_base(base->bdev);
	channel->data_offset = disk->layout.data_offset;
	channel->cipher = disk->ciphers[reactor_index()];
}

static void destroy_wait(struct bdev *bdev)
{
	secret_free(crypto_disk_of(bdev)->key);
	declared_bdev_destroy_wait(bdev);
}

/* Not `is_filter`, since its base can never stand in for it. */
const struct bdev_ops crypto_ops = {
	.channel_size = sizeof(struct crypto_channel),
	.submit = submit,
	.start_piece = start_piece,
	.base = declared_bdev_base_at,
	.open_wait = open_wait,
	.channel_start = channel_start,
	.close_wait = close_wait,
	.activate_wait = declared_bdev_activate_wait,
	.deactivate_wait = declared_bdev_deactivate_wait,
	.cache_id = declared_bdev_cache_id,
	.describe = crypto_describe,
	.destroy_wait = destroy_wait,
	.hands_over = true,
};
