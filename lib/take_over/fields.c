/* Members of a structure, to and from a part's state. */
#include "internal.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a number's low bytes come first");

static bool is_number(const struct take_over_field *field)
{
	return field->size <= sizeof(json_int_t) && is_power_of_two(field->size);
}

json_t *take_over_save_fields(const struct take_over_field *fields, const void *object,
			      json_t *state)
{
	for (const struct take_over_field *field = fields; field->key; field++) {
		const char *member = (const char *)object + field->offset;
		json_int_t number = 0;

		if (is_number(field))
			memcpy(&number, member, field->size);
		json_object_set_new_nocheck(state, field->key,
					    is_number(field)
						    ? json_integer(number)
						    : take_over_give_bytes(member, field->size));
	}
	return state;
}

void take_over_adopt_fields(const struct take_over_field *fields, void *object, const json_t *state)
{
	for (const struct take_over_field *field = fields; field->key; field++) {
		const json_t *value = json_object_get(state, field->key);
		char *member = (char *)object + field->offset;
		json_int_t number = json_integer_value(value);

		if (is_number(field) && json_is_integer(value))
			memcpy(member, &number, field->size);
		else
			take_over_copy_bytes(value, member, field->size);
	}
}
