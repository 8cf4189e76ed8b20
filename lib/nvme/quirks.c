/*
 * Drives that need what they do not ask for. Whatever can be noticed at run time, or costs other
 * drives nothing, is done for all and is not listed. None of these has been tried here.
 *
 * [1] FreeBSD's table of NVMe devices, in sys/dev/nvme/nvme_pci.c.
 * [2] "nvme: associate stripe size quirk with D4512", on the linux-nvme list in June 2020: Intel's
 *     drives from before NOIOB are slower where a command crosses a stripe.
 * [3] FreeBSD's commit r326937: some drives must be left alone for 2.3 s once they are disabled.
 * [4] github.com/spdk/spdk/issues/139: an Intel SSD 750 times out unless it is left alone after a
 *     PCI reset, and 0.5 s is too short where 2 s is not.
 */
#include "internal.h"

static const struct quirks table[] = {
	/* Intel SSD 750, and DC P3500, P3600 and P3700 [1, 2, 4] */
	{0x8086, 0x0953, .has_stripes = true, .after_reset_ms = 2000},
	{0x8086, 0x0a53, .has_stripes = true},	    /* Intel DC P3520 [1, 2] */
	{0x8086, 0x0a54, .has_stripes = true},	    /* Intel DC P4500 [1, 2] */
	{0x8086, 0x0a55, .has_stripes = true},	    /* Dell's Intel P4600 [1, 2] */
	{0x1c58, 0x0003, .after_disable_ms = 2300}, /* HGST SN100 [1, 3] */
	{0x1c58, 0x0023, .after_disable_ms = 2300}, /* WDC SN200 [1, 3] */
	{0x1c5f, 0x0540, .after_disable_ms = 2300}, /* Memblaze PBlaze4 [1, 3] */
	{0x144d, 0xa821, .after_disable_ms = 2300}, /* Samsung PM1725 [1, 3] */
	{0x144d, 0xa822, .after_disable_ms = 2300}, /* Samsung PM1725a [1, 3] */
};

struct quirks quirks_of(const struct nvme_link *link)
{
	for (size_t i = 0; i < ARRAY_SIZE(table); i++)
		if (table[i].vendor_id == link->vendor_id && table[i].device_id == link->device_id)
			return table[i];
	return (struct quirks){0};
}
