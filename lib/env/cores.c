/* Sets of cores as text, and where a core is. */
#include <ctype.h>
#include <numa.h>
#include <penstock/env.h>
#include <string.h>

static const char hex_digits[] = "0123456789abcdef";

static int parse_mask(const char *text, cpu_set_t *cores)
{
	size_t length;

	if (!strncasecmp(text, "0x", 2))
		text += 2;
	length = strlen(text);
	if (!length)
		return -EINVAL;
	for (size_t i = 0; i < length; i++) {
		const char *digit =
			strchr(hex_digits, tolower((unsigned char)text[length - 1 - i]));

		if (!digit)
			return -EINVAL;
		if (*digit != '0' && i >= CPU_SETSIZE / 4)
			return -ERANGE;
		for (unsigned bit = 0; bit < 4; bit++)
			if ((digit - hex_digits) & BIT(bit))
				CPU_SET(i * 4 + bit, cores);
	}
	return 0;
}

/* Takes a number and the blanks around it. Returns it, or an error. */
static int take_core(const char **text)
{
	unsigned long core;
	char *end;

	*text += strspn(*text, " \t");
	if (!isdigit((unsigned char)**text))
		return -EINVAL;
	core = strtoul(*text, &end, 10);
	*text = end + strspn(end, " \t");
	return core < CPU_SETSIZE ? (int)core : -ERANGE;
}

static int parse_list(const char *text, cpu_set_t *cores)
{
	if (!strcmp(text, "[]"))
		return 0;
	do {
		int first, last;

		text++;
		first = last = take_core(&text);
		if (first >= 0 && *text == '-') {
			text++;
			last = take_core(&text);
		}
		if (last < 0)
			return last;
		if (last < first)
			return -EINVAL;
		while (first <= last)
			CPU_SET(first++, cores);
	} while (*text == ',');
	return strcmp(text, "]") ? -EINVAL : 0;
}

int env_parse_cores(const char *text, cpu_set_t *cores, struct error *err)
{
	cpu_set_t parsed;
	int rc;

	CPU_ZERO(&parsed);
	rc = *text == '[' ? parse_list(text, &parsed) : parse_mask(text, &parsed);
	if (rc == -ERANGE)
		return error_set(err, -EINVAL, "'%.300s' names a core above the highest, %d", text,
				 CPU_SETSIZE - 1);
	if (rc)
		return error_set(
			err, rc,
			"'%.300s' is not a set of cores; give a hexadecimal mask such as 0x5, "
			"or a list such as [0,2-3]",
			text);
	if (!CPU_COUNT(&parsed))
		return error_set(err, -EINVAL, "'%.300s' names no core; give at least one", text);
	*cores = parsed;
	return 0;
}

void env_format_cores(const cpu_set_t *cores, char mask[ENV_MASK_SIZE])
{
	char *end = mask;

	for (unsigned i = CPU_SETSIZE / 4; i--;) {
		unsigned digit = 0;

		for (unsigned bit = 0; bit < 4; bit++)
			if (CPU_ISSET(i * 4 + bit, cores))
				digit |= BIT(bit);
		if (digit || end > mask || !i)
			*end++ = hex_digits[digit];
	}
	*end = '\0';
}

int env_core_node(unsigned core)
{
	int node = numa_available() < 0 ? -1 : numa_node_of_cpu(core);

	return node < 0 ? ENV_ANY_NODE : node;
}
