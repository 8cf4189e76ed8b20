/* bdev_nvme_send_cmd, on a model controller that fails the test at any stray transfer. */
#include "models/nvme_bdevs.h"

#include <openssl/evp.h>

enum { ADMIN, IO };

static struct nvme_model *model;
static struct nvme_completion completion;
static uint8_t received[64 * KiB];
static unsigned timeout_ms;

static json_t *base64(const void *bytes, size_t size)
{
	AUTO_FREE char *text = zalloc(2 * size + 8);

	EVP_EncodeBlock((uint8_t *)text, bytes, (int)size);
	return json_string(text);
}

static void take(const json_t *reply, const char *key, void *to, size_t size)
{
	AUTO_FREE char *text = string_copy(json_string_value(json_object_get(reply, key)));
	AUTO_FREE uint8_t *bytes = zalloc(size + 3);

	CHECK(strlen(text) == div_round_up(size, 3) * 4 && !strpbrk(text, "+/"));
	for (char *at = text; (at = strpbrk(at, "-_"));)
		*at = *at == '-' ? '+' : '/';
	CHECK(EVP_DecodeBlock(bytes, (uint8_t *)text, (int)strlen(text)) > 0);
	memcpy(to, bytes, size);
}

/* With no `sent`, it asks for `length` bytes. */
static int send_command(int type, struct nvme_command command, const void *sent, size_t length)
{
	json_auto_t *reply = NULL;
	int status = call("bdev_nvme_send_cmd",
			  json_pack("{ss ss ss so so si}", "name", "a", "cmd_type",
				    type == IO ? "io" : "admin", "data_direction",
				    sent ? "h2c" : "c2h", "cmdbuf",
				    base64(&command, sizeof(command)), sent ? "data" : "data_len",
				    sent ? base64(sent, length) : json_integer((json_int_t)length),
				    "timeout_ms", timeout_ms),
			  &reply);

	if (status)
		return status;
	take(reply, "cpl", &completion, sizeof(completion));
	CHECK_EQ(json_object_size(reply), !sent && length ? 2 : 1);
	if (!sent && length)
		take(reply, "data", received, length);
	return 0;
}

static int format(uint32_t nsid, unsigned index)
{
	struct nvme_command command = {.opcode = NVME_ADMIN_FORMAT, .nsid = nsid, .cdw10 = index};

	return send_command(ADMIN, command, NULL, 0);
}

static struct bdev_desc *start(void)
{
	model = model_create("a");
	model_add_namespace(model, 2, 9);
	model->namespaces[2].lbaf[2].lbads = 12;
	model->namespaces[2].nlbaf = 2;
	return attach_and_open(model);
}

TEST(a_reply_has_the_data_and_the_drives_own_status)
{
	struct bdev_desc *desc = start();
	struct nvme_command identify = {.opcode = NVME_ADMIN_IDENTIFY,
					.flags = NVME_FLAGS_SGL,
					.prp1 = 0xdead,
					.cdw10 = NVME_IDENTIFY_CONTROLLER};

	for (size_t length = 60; length <= 5 * NVME_IDENTIFY_SIZE; length += 4039) {
		CHECK_EQ(send_command(ADMIN, identify, NULL, length), 0);
		CHECK_EQ(completion.status >> 1, NVME_SUCCESS);
		CHECK_BYTES(received, &model->identify, MIN(length, NVME_IDENTIFY_SIZE));
	}
	identify.cdw10 = 0x77;
	CHECK_EQ(send_command(ADMIN, identify, NULL, NVME_IDENTIFY_SIZE), 0);
	CHECK_EQ(completion.status >> 1, NVME_INVALID_FIELD | NVME_STATUS_DNR);
	finish(desc);
}

TEST(a_format_is_refused_under_a_user_and_otherwise_renews_the_bdev)
{
	struct bdev_desc *desc = start();

	check_writes(model, desc, 0);
	CHECK_EQ(format(1, 1), -EBUSY);
	CHECK_CONTAINS(err.message, "may change the data of bdev an1");
	CHECK_EQ(format(NVME_ALL_NAMESPACES, 1), -EBUSY);
	CHECK_EQ(format(0, 1), -EBUSY);
	CHECK_EQ(bdev_find("an2")->block_size, 512);
	CHECK_EQ(format(2, 2), 0);
	CHECK_EQ(bdev_find("an2")->block_size, 4096);
	CHECK_EQ(format(2, 0), 0); /* with metadata */
	CHECK(!bdev_find("an2"));
	CHECK_EQ(format(2, 1), 0);
	CHECK_EQ(bdev_find("an2")->block_size, 512);
	CHECK_BYTES(model->disks[1], data, 8 * BLOCK);
	finish(desc);
}

TEST(a_format_that_takes_all_namespaces_needs_all_to_be_unused)
{
	model = model_create("a");
	model->identify.fna = 1;
	model_add_namespace(model, 2, 9);

	struct bdev_desc *desc = attach_and_open(model);

	CHECK_EQ(format(2, 1), -EBUSY);
	CHECK(bdev_find("an2"));
	finish(desc);
}

TEST(a_format_does_not_reach_a_bdev_by_way_of_the_drives_other_port)
{
	struct nvme_model *other = model_create("b");

	model = model_create("a");
	model->identify.cmic = other->identify.cmic = NVME_CMIC_MULTI_CONTROLLER;
	other->namespaces[1].nsze = 0;
	model_add_namespace(other, 2, 9);
	CHECK_EQ(attach(model) ?: attach(other), 0);
	CHECK_EQ(format(NVME_ALL_NAMESPACES, 1), -EBUSY);
	CHECK_CONTAINS(err.message, "detach NVMe controller b first");
	CHECK_EQ(format(1, 1), 0);
	rpc_subsystems_stop_wait();
}

TEST(only_what_is_known_to_be_harmless_reaches_a_drive_in_use)
{
	static const uint8_t admin[] = {0x02, 0x06, 0x09, 0x0a, 0x10, 0x11, 0x14, 0x18, 0x82};
	static const uint8_t io[] = {0x00, 0x02, 0x05, 0x0c};
	struct bdev_desc *desc = start();

	for (unsigned opcode = 0; opcode <= UINT8_MAX; opcode++) {
		struct nvme_command command = {.opcode = opcode, .nsid = 1, .cdw10 = 1};
		const void *sent = opcode & 1 ? data : NULL;

		if (!memchr(admin, (int)opcode, sizeof(admin))) {
			int status = send_command(ADMIN, command, sent, 4096);

			CHECK(status == -EBUSY || status == -EPERM);
		}
		if (!memchr(io, (int)opcode, sizeof(io)))
			CHECK_EQ(send_command(IO, command, sent, 4096), -EBUSY);
	}
	struct nvme_command feature = {.opcode = NVME_ADMIN_SET_FEATURES,
				       .cdw10 = NVME_FEATURE_HOST_MEMORY};

	CHECK_EQ(send_command(ADMIN, feature, NULL, 0), -EPERM);
	check_writes(model, desc, 0);
	finish(desc);
}

TEST(firmware_is_replaced_under_a_user)
{
	struct bdev_desc *desc = start();
	char image[5 * 4096] = "2.0     ";
	const char *revision;
	json_auto_t *health = NULL;

	random_fill(image + 8, sizeof(image) - 8);
	for (size_t size = 4096; size <= sizeof(image); size += 4096) {
		struct nvme_command download = {.opcode = NVME_ADMIN_FIRMWARE_DOWNLOAD,
						.cdw10 = size / 4 - 1};

		CHECK_EQ(send_command(ADMIN, download, image, size - 4), -EINVAL);
		CHECK_CONTAINS(err.message, "the command moves");
		CHECK_EQ(send_command(ADMIN, download, NULL, size), RPC_INVALID_PARAMS);
		CHECK_EQ(send_command(ADMIN, download, image, sizeof(image)), 0);
		CHECK_BYTES(model->firmware, image, size);
	}
	CHECK_EQ(send_command(ADMIN, (struct nvme_command){.opcode = NVME_ADMIN_FIRMWARE_COMMIT},
			      NULL, 0),
		 0);
	CHECK_EQ(call("bdev_nvme_get_controller_health_info", json_pack("{ss}", "name", "a"),
		      &health),
		 0);
	CHECK_EQ(json_unpack(health, "{ss}", "firmware_revision", &revision), 0);
	CHECK_TEXT(revision, "2.0");
	check_writes(model, desc, 0);
	finish(desc);
}

TEST(io_commands_take_turns_with_requests_and_a_late_one_brings_a_reset)
{
	struct bdev_desc *desc = start();
	struct nvme_command command = {.opcode = NVME_IO_WRITE, .nsid = 2, .slba = 3, .cdw12 = 23};
	char blocks[24 * 512];

	random_fill(blocks, sizeof(blocks));
	begin_writes(desc, REQUESTS);
	CHECK_EQ(send_command(IO, command, blocks, sizeof(blocks)), 0);
	CHECK_BYTES(model->disks[2] + 3 * 512, blocks, sizeof(blocks));
	command.opcode = NVME_IO_READ;
	CHECK_EQ(send_command(IO, command, NULL, sizeof(blocks)), 0);
	CHECK_BYTES(received, blocks, sizeof(blocks));
	CHECK_EQ(send_command(IO, command, NULL, 4096), -EINVAL);
	end_writes(model, REQUESTS, 0);

	model_set(model, holds_until_reset, true);
	timeout_ms = 20;
	CHECK_EQ(send_command(IO, command, NULL, sizeof(blocks)), -ETIMEDOUT);
	CHECK_EQ(model_get(model, enables), 2);
	check_writes(model, desc, 0);
	finish(desc);
}

static int send_text(const char *cmdbuf)
{
	return call("bdev_nvme_send_cmd",
		    json_pack("{ss ss ss ss si}", "name", "a", "cmd_type", "admin",
			      "data_direction", "c2h", "cmdbuf", cmdbuf, "data_len", 60),
		    NULL);
}

TEST(base64_is_taken_as_tools_write_it_and_nothing_else_is)
{
	static const char *const endings[] = {"==", "", "==\n", "==\r\n", "\n=="};
	static const char *const wrong[] = {"", "=", "A", "AAAA", "=AA", "AA!"};
	struct bdev_desc *desc = start();
	char start[85] = "";

	memset(start, 'A', 84);
	memcpy(start, "BgAAAAEA", 8);
	memcpy(start + 32, "-_+/", 4);
	for (size_t i = 0; i < ARRAY_SIZE(endings); i++) {
		AUTO_FREE char *text =
			string_printf("%.76s\n%sAA%s", start, start + 76, endings[i]);

		CHECK_EQ(send_text(text), 0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(wrong); i++) {
		AUTO_FREE char *text = string_printf("%s%s", start, wrong[i]);

		CHECK_EQ(send_text(text), RPC_INVALID_PARAMS);
	}
	finish(desc);
}
