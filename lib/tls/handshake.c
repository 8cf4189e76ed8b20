/*
 * Handshakes. Neither side has a certificate or trusts any, and there are no tickets, so the only
 * way through one is with the pre-shared key.
 */
#include "internal.h"

#include <openssl/err.h>
#include <penstock/control.h>
#include <penstock/env.h>
#include <poll.h>
#include <string.h>

#define SHA256_SUITE "TLS_AES_128_GCM_SHA256"
#define SHA384_SUITE "TLS_AES_256_GCM_SHA384"
#define MAX_STRAY_MESSAGES 16

/* A key goes with one hash, so it decides the cipher suite. */
static SSL_SESSION *session_for(SSL *ssl, const struct tls_psk *psk)
{
	bool is_long = psk->length == 48;
	const SSL_CIPHER *cipher = SSL_CIPHER_find(ssl, (const uint8_t[]){0x13, is_long ? 2 : 1});
	SSL_SESSION *session = SSL_SESSION_new();

	if (session && cipher && SSL_SESSION_set1_master_key(session, psk->key, psk->length) &&
	    SSL_SESSION_set_cipher(session, cipher) &&
	    SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
		return session;
	SSL_SESSION_free(session);
	return NULL;
}

static int offer_psk(SSL *ssl, const EVP_MD *hash, const uint8_t **identity, size_t *length,
		     SSL_SESSION **session)
{
	const struct tls *tls = SSL_get_app_data(ssl);

	(void)hash;
	*identity = (const uint8_t *)tls->psk.identity;
	*length = strlen(tls->psk.identity);
	*session = session_for(ssl, &tls->psk);
	return !!*session;
}

/*
 * OpenSSL asks about each identity that is offered until it has one to use, so the last is the one
 * that was proved. It has chosen the suite by then, and passes over a key for another hash.
 */
static int find_psk(SSL *ssl, const uint8_t *identity, size_t length, SSL_SESSION **session)
{
	struct tls *tls = SSL_get_app_data(ssl);

	*session = NULL;
	if (length >= TLS_MAX_IDENTITY || memchr(identity, 0, length))
		return 1;
	memset(&tls->psk, 0, sizeof(tls->psk));
	memcpy(tls->psk.identity, identity, length);
	if (tls->find(&tls->psk, tls->find_arg))
		*session = session_for(ssl, &tls->psk);
	return 1;
}

static bool use_suite_of(SSL *ssl, const struct tls_psk *psk)
{
	return SSL_set_ciphersuites(ssl, psk->length == 48 ? SHA384_SUITE : SHA256_SUITE);
}

static size_t big_endian_16(const uint8_t *bytes)
{
	return bytes[0] << 8 | bytes[1];
}

/* A client may offer both suites, so look ahead at which one its first known identity needs. */
static int choose_suite(SSL *ssl, int *alert, void *unused)
{
	const struct tls *tls = SSL_get_app_data(ssl);
	const uint8_t *offer;
	size_t size;

	(void)unused;
	if (!SSL_client_hello_get0_ext(ssl, TLSEXT_TYPE_psk, &offer, &size) || size < 2)
		size = 0;
	else
		size = MIN(size, 2 + big_endian_16(offer));
	/* Each has its length before it, and four bytes of a ticket's age after it. */
	for (size_t at = 2; at + 2 <= size; at += 2 + big_endian_16(offer + at) + 4) {
		SSL_SESSION *session = NULL;

		if (range_fits(at + 2, big_endian_16(offer + at), size))
			find_psk(ssl, offer + at + 2, big_endian_16(offer + at), &session);
		SSL_SESSION_free(session);
		if (session && use_suite_of(ssl, &tls->psk))
			return SSL_CLIENT_HELLO_SUCCESS;
	}
	*alert = SSL_AD_UNKNOWN_PSK_IDENTITY;
	return SSL_CLIENT_HELLO_ERROR;
}

/* OpenSSL would stay in one read for as long as the peer sent it new keys or tickets. */
static void limit_messages(int is_ours, int version, int type, const void *message, size_t length,
			   SSL *ssl, void *unused)
{
	struct tls *tls = SSL_get_app_data(ssl);

	(void)version, (void)message, (void)length, (void)unused;
	if (!is_ours && type == SSL3_RT_HANDSHAKE && ++tls->stray_messages > MAX_STRAY_MESSAGES)
		SSL_set_shutdown(ssl, SSL_SENT_SHUTDOWN | SSL_RECEIVED_SHUTDOWN);
}

static SSL_CTX *shared_context(void)
{
	static SSL_CTX *context;

	ASSERT_CONTROL_THREAD();
	if (context || !(context = SSL_CTX_new(TLS_method())))
		return context;
	SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
	SSL_CTX_set_num_tickets(context, 0);
	SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
	/* NVMe's PDUs have lengths, so a stream that is cut short deceives nobody. */
	SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
	SSL_CTX_set_msg_callback(context, limit_messages);
	SSL_CTX_set_read_ahead(context, true);
	SSL_CTX_set_psk_use_session_callback(context, offer_psk);
	SSL_CTX_set_psk_find_session_callback(context, find_psk);
	SSL_CTX_set_client_hello_cb(context, choose_suite, NULL);
	return context;
}

static struct tls *tls_new(int fd)
{
	SSL_CTX *context = shared_context();
	struct tls *tls = context ? secret_alloc(sizeof(*tls)) : NULL;

	if (!tls)
		return NULL;
	tls->ssl = SSL_new(context);
	if (tls->ssl && SSL_set_fd(tls->ssl, fd) && SSL_set_app_data(tls->ssl, tls))
		return tls;
	tls_free(tls);
	return NULL;
}

void tls_free(struct tls *tls)
{
	if (tls)
		SSL_free(tls->ssl);
	secret_free(tls);
}

static int explain(const struct tls *tls, struct error *err)
{
	unsigned long code = ERR_get_error();
	const char *reason = code ? ERR_reason_error_string(code) : "the peer hung up";

	if (SSL_is_server(tls->ssl) && ERR_GET_REASON(code) == SSL_R_CALLBACK_FAILED)
		reason = "there is no key for the peer's identity";
	ERR_clear_error();
	return error_set(err, -EACCES,
			 "the TLS handshake failed (%s); check that both sides use TLS, with the "
			 "same key and names",
			 reason ?: "no reason is given");
}

static int shake_wait(struct tls *tls, int fd, uint64_t timeout_us, struct error *err)
{
	uint64_t start_ticks = env_ticks();

	for (int result; ERR_clear_error(), (result = SSL_do_handshake(tls->ssl)) != 1;) {
		int want = SSL_get_error(tls->ssl, result);

		if (want != SSL_ERROR_WANT_READ && want != SSL_ERROR_WANT_WRITE)
			return explain(tls, err);

		int rc = tls_ready_wait(fd, want == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT,
					start_ticks, timeout_us);

		if (rc)
			return error_set(err, rc, "the TLS handshake failed: %s", strerror(-rc));
	}
	if (!SSL_session_reused(tls->ssl))
		return error_set(err, -EACCES, "the peer did not use the pre-shared key");
	return 0;
}

static int finish_wait(struct tls **tls, int fd, uint64_t timeout_us, struct error *err)
{
	if (!*tls)
		return error_set(err, -ENOMEM, "no memory for a TLS session");

	int rc = shake_wait(*tls, fd, timeout_us, err);

	explicit_bzero((*tls)->psk.key, sizeof((*tls)->psk.key));
	if (rc) {
		tls_free(*tls);
		*tls = NULL;
	}
	return rc;
}

int tls_connect_wait(int fd, const struct tls_psk *psk, uint64_t timeout_us, struct tls **tls,
		     struct error *err)
{
	*tls = tls_new(fd);
	if (*tls) {
		(*tls)->psk = *psk;
		use_suite_of((*tls)->ssl, psk);
		SSL_set_verify((*tls)->ssl, SSL_VERIFY_PEER, NULL);
		SSL_set_connect_state((*tls)->ssl);
	}
	return finish_wait(tls, fd, timeout_us, err);
}

int tls_accept_wait(int fd, tls_find_psk *find, void *arg, uint64_t timeout_us, struct tls **tls,
		    struct error *err)
{
	*tls = tls_new(fd);
	if (*tls) {
		(*tls)->find = find;
		(*tls)->find_arg = arg;
		SSL_set_accept_state((*tls)->ssl);
	}
	return finish_wait(tls, fd, timeout_us, err);
}

const char *tls_identity(const struct tls *tls)
{
	return tls->psk.identity;
}
