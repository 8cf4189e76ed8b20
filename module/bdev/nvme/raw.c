/* An operator's command. Whatever is not known to be harmless is taken to change data. */
#include "raw.h"

#include <ctype.h>
#include <openssl/evp.h>
#include <string.h>

/* In dword 10 of the commands for namespaces: 0 creates or attaches. */
#define SELECT NVME_BITS(3, 0)

uint8_t *raw_decode(const char *text, size_t *size)
{
	AUTO_FREE uint8_t *plain = zalloc(strlen(text) + 4);
	size_t count = 0;
	bool is_padded = false;

	for (; *text; text++) {
		if (isspace((unsigned char)*text))
			continue;
		if (*text == '=')
			is_padded = true;
		else if (is_padded || !(isalnum((unsigned char)*text) || strchr("+/-_", *text)))
			return NULL;
		else
			plain[count++] = *text == '-' ? '+' : *text == '_' ? '/' : *text;
	}
	if (count % 4 == 1)
		return NULL;
	*size = count * 3 / 4;
	while (count % 4)
		plain[count++] = 'A';

	uint8_t *bytes = zalloc(count + 1);

	EVP_DecodeBlock(bytes, plain, (int)count);
	return bytes;
}

json_t *raw_encode(const void *bytes, size_t size)
{
	AUTO_FREE char *text = zalloc(div_round_up(size, 3) * 4 + 1);

	EVP_EncodeBlock((uint8_t *)text, bytes, (int)size);
	for (char *at = text; (at = strpbrk(at, "+/"));)
		*at = *at == '+' ? '-' : '_';
	return json_string(text);
}

static void set_length(struct raw_effect *effect, uint64_t length)
{
	effect->length = length;
	effect->has_length = true;
}

static int refuse(struct error *err, const char *what)
{
	return error_set(err, -EPERM, "cmdbuf: only the driver may %s", what);
}

static int judge_feature(const struct nvme_command *command, struct raw_effect *effect,
			 struct error *err)
{
	uint8_t feature = NVME_GET(NVME_FEATURE_ID, command->cdw10);

	if (feature == NVME_FEATURE_QUEUES || feature == NVME_FEATURE_HOST_MEMORY ||
	    feature == NVME_FEATURE_ASYNC_EVENTS)
		return refuse(err, "set up queues, events and host memory");
	/* From there on they are the command set's, such as write protection, and the vendor's. */
	if (feature < 0x80)
		effect->changed_nsid = 0;
	return 0;
}

static int judge_admin(const struct nvme_command *command,
		       const struct nvme_identify_controller *controller, struct raw_effect *effect,
		       struct error *err)
{
	uint32_t named = command->nsid ?: NVME_ALL_NAMESPACES;

	effect->changed_nsid = NVME_ALL_NAMESPACES;
	switch (command->opcode) {
	case NVME_ADMIN_CREATE_SQ:
	case NVME_ADMIN_CREATE_CQ:
	case NVME_ADMIN_DELETE_SQ:
	case NVME_ADMIN_DELETE_CQ:
	case NVME_ADMIN_DOORBELL_BUFFER:
		return refuse(err, "make and delete queues and doorbells");
	case NVME_ADMIN_ABORT:
	case NVME_ADMIN_ASYNC_EVENT:
		return refuse(err, "abort commands and ask for events");
	case NVME_ADMIN_SET_FEATURES:
		return judge_feature(command, effect, err);
	case NVME_ADMIN_FORMAT:
		set_length(effect, 0);
		if (!(controller->fna & NVME_FNA_ALL_NAMESPACES))
			effect->changed_nsid = named;
		effect->is_slow = true;
		return 0;
	case NVME_ADMIN_MANAGE_NAMESPACE:
	case NVME_ADMIN_ATTACH_NAMESPACE:
		if (command->opcode == NVME_ADMIN_ATTACH_NAMESPACE || !(command->cdw10 & SELECT))
			set_length(effect, NVME_IDENTIFY_SIZE);
		effect->changed_nsid = command->cdw10 & SELECT ? named : 0;
		effect->rescans = effect->is_slow = true;
		return 0;
	case NVME_ADMIN_SECURITY_SEND:
		set_length(effect, command->cdw11);
		effect->is_slow = true;
		return 0;
	case NVME_ADMIN_SECURITY_RECEIVE:
		set_length(effect, command->cdw11);
		break;
	case NVME_ADMIN_IDENTIFY:
		set_length(effect, NVME_IDENTIFY_SIZE);
		break;
	case NVME_ADMIN_GET_LOG_PAGE:
		set_length(effect, 4 * ((NVME_GET(NVME_LOG_DWORDS_HIGH, command->cdw11) << 16 |
					 NVME_GET(NVME_LOG_DWORDS_LOW, command->cdw10)) +
					1));
		break;
	case NVME_ADMIN_FIRMWARE_DOWNLOAD:
		set_length(effect, 4 * ((uint64_t)command->cdw10 + 1));
		break;
	case NVME_ADMIN_FIRMWARE_COMMIT:
		effect->rescans = effect->is_slow = true;
		break;
	case NVME_ADMIN_GET_FEATURES:
	case NVME_ADMIN_SELF_TEST:
	case NVME_ADMIN_KEEP_ALIVE:
		break;
	default:
		effect->is_slow = true;
		return 0;
	}
	effect->changed_nsid = 0;
	return 0;
}

static void judge_io(const struct nvme_command *command, unsigned block_shift,
		     struct raw_effect *effect)
{
	uint8_t opcode = command->opcode;

	if (opcode == NVME_IO_READ || opcode == NVME_IO_WRITE || opcode == NVME_IO_COMPARE)
		set_length(effect, (NVME_GET(NVME_RW_BLOCKS, command->cdw12) + 1) << block_shift);
	if (opcode == NVME_IO_DATASET)
		set_length(effect, (NVME_GET(NVME_DATASET_RANGES, command->cdw10) + 1) *
					   sizeof(struct nvme_dataset_range));
	if (opcode != NVME_IO_READ && opcode != NVME_IO_COMPARE && opcode != NVME_IO_VERIFY &&
	    opcode != NVME_IO_FLUSH)
		effect->changed_nsid = opcode < 0x80 ? command->nsid : NVME_ALL_NAMESPACES;
}

int raw_judge(const struct nvme_command *command, bool is_io, unsigned block_shift,
	      const struct nvme_identify_controller *controller, struct raw_effect *effect,
	      struct error *err)
{
	*effect = (struct raw_effect){0};
	if (command->flags & NVME_FLAGS_FUSE)
		return error_set(err, -EINVAL, "cmdbuf: a fused command cannot be sent alone");
	if (!is_io)
		return judge_admin(command, controller, effect, err);
	judge_io(command, block_shift, effect);
	return 0;
}
