/* Keys for NVMe over TLS: section 3.6.1 of the NVMe/TCP transport specification 1.0c. */
#pragma once

#include <penstock/nvme_fabrics.h>
#include <penstock/tls.h>

/* Whether a key is in the interchange format, NVMeTLSkey-1:HH:BASE64:. No message quotes it. */
int nvme_tls_check_key(const struct secret *key, struct error *err);

/*
 * Derives the identity and the TLS key that one host uses for one subsystem. A target compares the
 * identity with the one that was offered, since that names the hash too.
 */
int nvme_tls_derive(const struct secret *key, const char *hostnqn, const char *subnqn,
		    struct tls_psk *psk, struct error *err);

/* The names in "NVMe0R01 HOSTNQN SUBNQN". False where a peer's identity has another form. */
bool nvme_tls_parse_identity(const char *identity, char hostnqn[NVME_NQN_SIZE],
			     char subnqn[NVME_NQN_SIZE]);
