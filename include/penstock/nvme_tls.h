/* Keys for NVMe over TLS: section 3.6.1 of the NVMe/TCP transport specification 1.1. */
#pragma once

#include <penstock/nvme_fabrics.h>
#include <penstock/tls.h>

/* Whether a key is in the interchange format, NVMeTLSkey-1:HH:BASE64:. No message quotes it. */
int nvme_tls_check_key(const struct secret *key, struct error *err);

/* Of identities. SPDK knows only 0, and Linux prefers 1, which adds a digest of the key. */
#define NVME_TLS_VERSIONS 2

/* Derives the identity and the TLS key that one host uses for one subsystem. */
int nvme_tls_derive_version(const struct secret *key, unsigned version, const char *hostnqn,
			    const char *subnqn, struct tls_psk *psk, struct error *err);

/*
 * The same for a target, in the version of the identity that has been offered, which `psk` has. The
 * target then compares the two identities, since they name the hash too.
 */
int nvme_tls_derive(const struct secret *key, const char *hostnqn, const char *subnqn,
		    struct tls_psk *psk, struct error *err);

/* The names in "NVMe0R01 HOSTNQN SUBNQN" or "NVMe1R01 HOSTNQN SUBNQN DIGEST"; or false. */
bool nvme_tls_parse_identity(const char *identity, char hostnqn[NVME_NQN_SIZE],
			     char subnqn[NVME_NQN_SIZE]);
