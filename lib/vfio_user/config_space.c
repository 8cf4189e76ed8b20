/* The configuration space of a PCI Express endpoint: its bytes, and which of their bits change. */
#include "internal.h"

#include <string.h>

/* Where the capabilities lie. */
enum { POWER = 0x40, MSIX = 0x50, EXPRESS = 0x60 };

#define POWER_VERSION 3
#define EXPRESS_VERSION 2
#define INTERRUPT_PIN_A 1

struct field {
	uint8_t offset, size;
	uint32_t value, writable;
};

static void set_fields(struct vfio_user_client *client, const struct field *fields, size_t count)
{
	for (const struct field *field = fields; field < fields + count; field++) {
		for (unsigned i = 0; i < field->size; i++) {
			client->config[field->offset + i] = field->value >> 8 * i;
			client->config_writable[field->offset + i] = field->writable >> 8 * i;
		}
	}
}

void vfio_user_config_reset(struct vfio_user_client *client)
{
	const struct vfio_user_server *server = client->server;
	const struct field fields[] = {
		{PCI_VENDOR_ID, 2, server->vendor_id, 0},
		{PCI_DEVICE_ID, 2, server->device_id, 0},
		{PCI_COMMAND, 2, 0,
		 PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER | PCI_COMMAND_PARITY | PCI_COMMAND_SERR |
			 PCI_COMMAND_INTX_DISABLE},
		{PCI_STATUS, 2, PCI_STATUS_CAP_LIST, 0},
		{PCI_CLASS_PROG, 3, server->class_code, 0},
		{PCI_CACHE_LINE_SIZE, 1, 0, UINT8_MAX},
		{PCI_BASE_ADDRESS_0, 4, PCI_BASE_ADDRESS_MEM_TYPE_64, -server->bar_size},
		{PCI_BASE_ADDRESS_1, 4, 0, UINT32_MAX},
		{PCI_BASE_ADDRESS_0 + 4 * MSIX_BAR, 4, 0, -(uint32_t)MSIX_BAR_SIZE},
		{PCI_SUBSYSTEM_VENDOR_ID, 2, server->vendor_id, 0},
		{PCI_SUBSYSTEM_ID, 2, server->device_id, 0},
		{PCI_CAPABILITY_LIST, 1, POWER, 0},
		{PCI_INTERRUPT_LINE, 1, 0, UINT8_MAX},
		{PCI_INTERRUPT_PIN, 1, INTERRUPT_PIN_A, 0},

		{POWER, 2, PCI_CAP_ID_PM | MSIX << 8, 0},
		{POWER + PCI_PM_PMC, 2, POWER_VERSION, 0},
		{POWER + PCI_PM_CTRL, 2, PCI_PM_CTRL_NO_SOFT_RESET, PCI_PM_CTRL_STATE_MASK},

		{MSIX, 2, PCI_CAP_ID_MSIX | EXPRESS << 8, 0},
		{MSIX + PCI_MSIX_FLAGS, 2, server->vector_count - 1,
		 PCI_MSIX_FLAGS_ENABLE | PCI_MSIX_FLAGS_MASKALL},
		{MSIX + PCI_MSIX_TABLE, 4, MSIX_BAR, 0},
		{MSIX + PCI_MSIX_PBA, 4, MSIX_BAR | MSIX_TABLE_SIZE, 0},

		{EXPRESS, 2, PCI_CAP_ID_EXP, 0},
		{EXPRESS + PCI_EXP_FLAGS, 2, EXPRESS_VERSION | PCI_EXP_TYPE_ENDPOINT << 4, 0},
		{EXPRESS + PCI_EXP_DEVCAP, 4, PCI_EXP_DEVCAP_RBER | PCI_EXP_DEVCAP_FLR, 0},
		{EXPRESS + PCI_EXP_DEVCTL, 2, PCI_EXP_DEVCTL_READRQ_512B,
		 PCI_EXP_DEVCTL_BCR_FLR - 1},
		{EXPRESS + PCI_EXP_LNKCAP, 4, PCI_EXP_LNKCAP_SLS_2_5GB | PCI_EXP_LNKSTA_NLW_X1, 0},
		{EXPRESS + PCI_EXP_LNKSTA, 2, PCI_EXP_LNKSTA_CLS_2_5GB | PCI_EXP_LNKSTA_NLW_X1, 0},
	};

	set_fields(client, fields, ARRAY_SIZE(fields));
	memset(client->msix_table, 0, sizeof(client->msix_table));
	for (size_t at = 0; at < MSIX_TABLE_SIZE; at += PCI_MSIX_ENTRY_SIZE)
		client->msix_table[at + PCI_MSIX_ENTRY_VECTOR_CTRL] = PCI_MSIX_ENTRY_CTRL_MASKBIT;
}

bool vfio_user_config_write(struct vfio_user_client *client, size_t offset, const uint8_t *from,
			    size_t length)
{
	size_t reset_at = EXPRESS + PCI_EXP_DEVCTL + 1 - offset;

	for (size_t i = 0; i < length; i++) {
		uint8_t *byte = &client->config[offset + i];

		*byte ^= (*byte ^ from[i]) & client->config_writable[offset + i];
	}
	return reset_at < length && from[reset_at] & PCI_EXP_DEVCTL_BCR_FLR >> 8;
}

static uint16_t word_at(const struct vfio_user_client *client, size_t offset)
{
	return client->config[offset] | client->config[offset + 1] << 8;
}

bool vfio_user_config_allows_intx(const struct vfio_user_client *client)
{
	return !(word_at(client, PCI_COMMAND) & PCI_COMMAND_INTX_DISABLE) &&
	       !(word_at(client, MSIX + PCI_MSIX_FLAGS) & PCI_MSIX_FLAGS_ENABLE);
}
