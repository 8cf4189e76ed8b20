/*
 * xtsrate LIBRARY BLOCK_SIZE REQUEST_SIZE DISK_SIZE encrypt|decrypt SECONDS
 *
 * Prints how many requests a second a library gets through with aes-xts-plain64 and a key of 512
 * bits, and nothing else in the way. Each goes between one buffer and a random place in DISK_SIZE
 * bytes of memory.
 */
#include <gcrypt.h>
#include <openssl/evp.h>
#include <penstock/util.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define SECTOR_BYTES 512
#define HUGE_PAGE_BYTES (2 * MiB)

static gcry_cipher_hd_t handle;
static EVP_CIPHER_CTX *context;
static bool encrypts;

static bool run_libgcrypt(const uint64_t *tweak, void *to, const void *from, size_t size)
{
	static uint64_t next = UINT64_MAX; /* the library counts on by itself */
	bool follows = *tweak == next;

	next = *tweak + 1;
	return (follows || !gcry_cipher_setiv(handle, tweak, 16)) &&
	       !(encrypts ? gcry_cipher_encrypt : gcry_cipher_decrypt)(handle, to, size, from,
								       size);
}

static bool run_openssl(const uint64_t *tweak, void *to, const void *from, size_t size)
{
	int length;

	return EVP_CipherInit_ex(context, NULL, NULL, NULL, (const void *)tweak, -1) &&
	       EVP_CipherUpdate(context, to, &length, from, (int)size);
}

static bool set_keys(void)
{
	unsigned char key[64];

	for (size_t i = 0; i < sizeof(key); i++)
		key[i] = i;
	context = EVP_CIPHER_CTX_new();
	return gcry_check_version(NULL) &&
	       !gcry_cipher_open(&handle, GCRY_CIPHER_AES256, GCRY_CIPHER_MODE_XTS, 0) &&
	       !gcry_cipher_setkey(handle, key, sizeof(key)) && context &&
	       EVP_CipherInit_ex(context, EVP_aes_256_xts(), NULL, key, NULL, encrypts);
}

static char *filled_memory(size_t size)
{
	char *memory = aligned_alloc(HUGE_PAGE_BYTES, round_up(size, HUGE_PAGE_BYTES));

	assert(memory);
	madvise(memory, size, MADV_HUGEPAGE);
	return memset(memory, 1, size);
}

static double now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	size_t sizes[3] = {0};

	for (int i = 0; argc == 7 && i < 3; i++)
		sizes[i] = strtoull(argv[2 + i], NULL, 0);

	size_t block = sizes[0], request = sizes[1], disk_size = sizes[2];

	if (!block || !request || request % block || disk_size < request) {
		fputs("usage: xtsrate libgcrypt|OpenSSL BLOCK_SIZE REQUEST_SIZE DISK_SIZE "
		      "encrypt|decrypt SECONDS\n",
		      stderr);
		return 2;
	}
	encrypts = !strcmp(argv[5], "encrypt");

	__auto_type run = strcmp(argv[1], "OpenSSL") ? run_libgcrypt : run_openssl;
	AUTO_FREE char *buffer = filled_memory(request), *disk = filled_memory(disk_size);
	bool works = set_keys();
	double seconds = strtod(argv[6], NULL), start_s = now_s(), elapsed_s;
	uint64_t count = 0;

	do {
		size_t offset = (size_t)lrand48() % (disk_size / request) * request;

		for (size_t at = 0; at < request; at += block) {
			uint64_t tweak[2] = {(offset + at) / SECTOR_BYTES};
			char *place = disk + offset + at;

			works &= encrypts ? run(tweak, place, buffer + at, block)
					  : run(tweak, buffer + at, place, block);
		}
		count++;
	} while ((elapsed_s = now_s() - start_s) < seconds);
	printf("%f\n", (double)count / elapsed_s);
	return !works;
}
