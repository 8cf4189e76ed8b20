/* Users, groups and modes, as chown(1) and chmod(1) take them. */
#include "socket_access.h"

#include <grp.h>
#include <pwd.h>
#include <string.h>

bool parse_number(const char *text, int base, unsigned long max, unsigned *number)
{
	char *end;
	unsigned long value = strtoul(text, &end, base);

	*number = value;
	return *text >= '0' && *text <= '9' && !*end && value <= max;
}

int parse_socket_owner(const char *text, struct socket_access *access, struct error *err)
{
	AUTO_FREE char *user = string_copy(text);
	char *group = strchrnul(user, ':');

	if (*group)
		*group++ = '\0';

	const struct passwd *known_user = getpwnam(user);

	if (known_user)
		access->user = known_user->pw_uid;
	else if (*user && !parse_number(user, 10, UINT32_MAX - 1, &access->user))
		return error_set(err, -EINVAL, "there is no user '%s'", user);

	const struct group *known_group = getgrnam(group);

	if (known_group)
		access->group = known_group->gr_gid;
	else if (*group && !parse_number(group, 10, UINT32_MAX - 1, &access->group))
		return error_set(err, -EINVAL, "there is no group '%s'", group);
	return 0;
}

int parse_socket_mode(const char *text, struct socket_access *access, struct error *err)
{
	if (!parse_number(text, 8, 0777, &access->mode) || !(access->mode & 0222))
		return error_set(
			err, -EINVAL,
			"'%s' is not an octal mode such as 660, in which somebody may write", text);
	return 0;
}
