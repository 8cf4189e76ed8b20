/* An operator's text for bdev_nvme_send_cmd, and the command that it may hold. Nothing is sent. */
#include "module/bdev/nvme/raw.h"
#include "support/fuzz.h"

#include <string.h>

void fuzz_one_wait(struct fuzz_input *input)
{
	static const struct nvme_identify_controller controller;
	struct nvme_command command;
	struct raw_effect effect;
	char text[200] = "";
	size_t size, again;

	fuzz_bytes(input, &command, sizeof(command));
	if (!raw_judge(&command, false, 9, &controller, &effect, NULL) &&
	    (command.opcode == NVME_ADMIN_FORMAT || command.opcode == NVME_ADMIN_SANITIZE))
		FUZZ_CHECK(effect.changed_nsid);
	raw_judge(&command, true, 16, &controller, &effect, NULL);

	fuzz_bytes(input, text, sizeof(text) - 1);

	AUTO_FREE uint8_t *bytes = raw_decode(text, &size);

	if (!bytes)
		return;

	json_auto_t *clean = raw_encode(bytes, size);
	AUTO_FREE uint8_t *same = raw_decode(json_string_value(clean), &again);

	FUZZ_CHECK(size <= strlen(text) && same && again == size && !memcmp(bytes, same, size));
}
