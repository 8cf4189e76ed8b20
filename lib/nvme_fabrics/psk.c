/*
 * From the key that the operator configures comes one that is retained for a host, and from that
 * the TLS key for one of its subsystems.
 */
#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <penstock/nvme_tls.h>
#include <stdio.h>
#include <string.h>
#include <zlib.h>

#define PREFIX "NVMeTLSkey-1:0"
#define CRC_SIZE 4

struct configured_key {
	unsigned hash; /* that makes the retained key: 0 for none, 1 for SHA-256, 2 for SHA-384 */
	size_t length;
	uint8_t bytes[54]; /* with the CRC and base64's padding */
	uint8_t retained[48], extracted[48];
};

static int malformed(struct error *err, const char *why)
{
	return error_set(err, -EINVAL,
			 "it is not in the PSK interchange format, as %s; make one with nvme "
			 "gen-tls-key",
			 why);
}

static int decode(const struct secret *secret, struct configured_key *key, struct error *err)
{
	const size_t start = strlen(PREFIX "1:");
	const char *text = (const char *)secret->bytes;
	uint32_t crc;

	if (!strncmp(text, "\xff\xfe", 2) || !strncmp(text, "\xfe\xff", 2))
		return malformed(err, "its file is UTF-16 and not plain text");
	if (secret->length <= start || strncmp(text, PREFIX, strlen(PREFIX)) != 0 ||
	    text[start - 2] < '0' || text[start - 2] > '2' || text[start - 1] != ':')
		return malformed(err, "it does not begin with NVMeTLSkey-1: and 00:, 01: or 02:");
	if (text[secret->length - 1] != ':')
		return malformed(err, "it does not end with a colon");

	size_t digits = secret->length - start - 1;

	key->hash = text[start - 2] - '0';
	key->length = digits == 48 ? 32 : 48;
	if ((digits != 48 && digits != 72) || (key->hash && key->length != 16 + 16 * key->hash))
		return malformed(err, "its length is wrong");
	if (EVP_DecodeBlock(key->bytes, secret->bytes + start, (int)digits) != (int)digits / 4 * 3)
		return malformed(err, "it is not base64");
	memcpy(&crc, key->bytes + key->length, CRC_SIZE);
	if (crc != crc32(0, key->bytes, key->length))
		return malformed(err, "its checksum is wrong");
	return 0;
}

static unsigned hash_number(const struct configured_key *key)
{
	return key->length == 32 ? 1 : 2;
}

static char *hash_name(const struct configured_key *key)
{
	return hash_number(key) == 1 ? "SHA256" : "SHA384";
}

static bool run_kdf(const char *name, const OSSL_PARAM *params, uint8_t *out, size_t length)
{
	EVP_KDF *kdf = EVP_KDF_fetch(NULL, name, NULL);
	EVP_KDF_CTX *context = kdf ? EVP_KDF_CTX_new(kdf) : NULL;
	bool done = context && EVP_KDF_derive(context, out, length, params) > 0;

	EVP_KDF_CTX_free(context);
	EVP_KDF_free(kdf);
	return done;
}

/* HKDF-Expand-Label(HKDF-Extract(0, from), label, context, length), as in RFC 8446. */
static bool derive(struct configured_key *key, uint8_t *from, const char *label,
		   const char *context, uint8_t *to)
{
	int extract = EVP_KDF_HKDF_MODE_EXTRACT_ONLY, expand = EVP_KDF_HKDF_MODE_EXPAND_ONLY;
	OSSL_PARAM hash =
		OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, hash_name(key), 0);
	const OSSL_PARAM extraction[] = {
		hash,
		OSSL_PARAM_int(OSSL_KDF_PARAM_MODE, &extract),
		OSSL_PARAM_octet_string(OSSL_KDF_PARAM_KEY, from, key->length),
		OSSL_PARAM_END,
	};
	const OSSL_PARAM expansion[] = {
		hash,
		OSSL_PARAM_int(OSSL_KDF_PARAM_MODE, &expand),
		OSSL_PARAM_octet_string(OSSL_KDF_PARAM_KEY, key->extracted, key->length),
		OSSL_PARAM_octet_string(OSSL_KDF_PARAM_PREFIX, "tls13 ", strlen("tls13 ")),
		OSSL_PARAM_octet_string(OSSL_KDF_PARAM_LABEL, (char *)label, strlen(label)),
		OSSL_PARAM_octet_string(OSSL_KDF_PARAM_DATA, (char *)context, strlen(context)),
		OSSL_PARAM_END,
	};

	return run_kdf(OSSL_KDF_NAME_HKDF, extraction, key->extracted, key->length) &&
	       run_kdf(OSSL_KDF_NAME_TLS1_3_KDF, expansion, to, key->length);
}

int nvme_tls_check_key(const struct secret *secret, struct error *err)
{
	AUTO_SECRET struct configured_key *key = secret_alloc(sizeof(*key));

	return key ? decode(secret, key, err) : error_set(err, -ENOMEM, "no memory for a key");
}

/* Version 1's context for the TLS key: the hash's number, and a digest of the retained key. */
static bool describe_key(const struct configured_key *key, const char *hostnqn, const char *subnqn,
			 char context[TLS_MAX_IDENTITY])
{
	AUTO_FREE char *names = string_printf("%s %s NVMe-over-Fabrics", hostnqn, subnqn);
	uint8_t digest[sizeof(key->retained)];

	return EVP_Q_mac(NULL, OSSL_MAC_NAME_HMAC, NULL, hash_name(key), NULL, key->retained,
			 key->length, (const uint8_t *)names, strlen(names), digest, sizeof(digest),
			 NULL) &&
	       EVP_EncodeBlock((uint8_t *)context + sprintf(context, "0%u ", hash_number(key)),
			       digest, (int)key->length);
}

static int cannot_derive(struct error *err)
{
	ERR_clear_error();
	return error_set(err, -EIO, "OpenSSL cannot derive a TLS key; check its configuration");
}

int nvme_tls_derive_version(const struct secret *secret, unsigned version, const char *hostnqn,
			    const char *subnqn, struct tls_psk *psk, struct error *err)
{
	AUTO_SECRET struct configured_key *key = secret_alloc(sizeof(*key));
	int rc = key ? decode(secret, key, err) : error_set(err, -ENOMEM, "no memory for a key");
	char context[TLS_MAX_IDENTITY];

	if (!key || rc)
		return rc;
	memcpy(key->retained, key->bytes, key->length);
	if ((key->hash && !derive(key, key->bytes, "HostNQN", hostnqn, key->retained)) ||
	    (version && !describe_key(key, hostnqn, subnqn, context)))
		return cannot_derive(err);

	/* In version 0 the identity is a label's context, whose length has one byte. */
	int most = version ? TLS_MAX_IDENTITY - 1 : UINT8_MAX;
	int length =
		snprintf(psk->identity, sizeof(psk->identity), "NVMe%uR0%u %s %s%s", version,
			 hash_number(key), hostnqn, subnqn, version ? strchr(context, ' ') : "");

	if (length > most)
		return error_set(err, -ENAMETOOLONG,
				 "for TLS, the NQNs of host and subsystem can have %zu bytes "
				 "together; choose shorter ones",
				 strlen(hostnqn) + strlen(subnqn) - (length - most));
	psk->length = key->length;
	if (!derive(key, key->retained, "nvme-tls-psk", version ? context : psk->identity,
		    psk->key))
		return cannot_derive(err);
	return 0;
}

static unsigned version_of(const char *identity)
{
	return !strncmp(identity, "NVMe1", strlen("NVMe1"));
}

int nvme_tls_derive(const struct secret *secret, const char *hostnqn, const char *subnqn,
		    struct tls_psk *psk, struct error *err)
{
	return nvme_tls_derive_version(secret, version_of(psk->identity), hostnqn, subnqn, psk,
				       err);
}

bool nvme_tls_parse_identity(const char *identity, char hostnqn[NVME_NQN_SIZE],
			     char subnqn[NVME_NQN_SIZE])
{
	int end = 0;

	return sscanf(identity, "NVMe%*1[01]R0%*1[12]%*1[ ]%223[^ ]%*1[ ]%223[^ ]%n", hostnqn,
		      subnqn, &end) == 2 &&
	       identity[end] == (version_of(identity) ? ' ' : '\0');
}
