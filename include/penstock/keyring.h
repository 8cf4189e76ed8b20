/*
 * Keys by name. Each is read from its file when it is added, and only the path is ever saved or
 * shown. For the control thread only.
 *
 * A user keeps the name, and looks the key up whenever it needs it. So a key that is removed serves
 * no new connection, and one that is added again under its name takes its place.
 */
#pragma once

#include <penstock/config.h>
#include <penstock/secret.h>

/* For a method that names a key: `.needs = &keyring_kind, .needs_param = "psk"`. */
extern const struct config_kind keyring_kind;

/* Refuses, with -ENOKEY, what can be no key's name and may be a key. */
int keyring_check_name(const char *name, struct error *err);

/* The file's text without the white space around it, until the next wait; or NULL, and -ENOKEY. */
const struct secret *keyring_find(const char *name, struct error *err);

/* Counts a user of the name, for keyring_get_keys. A key with users is listed after its removal. */
void keyring_hold(const char *name);
void keyring_release(const char *name);
