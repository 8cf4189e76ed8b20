/* The devices that have been bound to a driver through which we can reach them. */
#include <glob.h>
#include <penstock/pci.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

/* sysfs makes the link anew at each binding, with a new inode. */
uint64_t pci_binding(const char *address)
{
	AUTO_FREE char *path = string_printf("/sys/bus/pci/devices/%s/driver", address);
	struct stat link;

	return lstat(path, &link) ? 0 : link.st_ino;
}

static bool has_class(const char *folder, uint32_t class_code)
{
	AUTO_FREE char *path = string_printf("%s/class", folder);
	FILE *file = fopen(path, "re");
	char line[32];
	bool matches =
		file && fgets(line, sizeof(line), file) && strtoul(line, NULL, 16) == class_code;

	if (file)
		fclose(file);
	return matches;
}

struct pci_bound *pci_list_bound(uint32_t class_code)
{
	glob_t found = {0};

	glob("/sys/bus/pci/drivers/{vfio-pci,uio_pci_generic}/*:*", GLOB_BRACE, NULL, &found);

	struct pci_bound *list = zalloc((found.gl_pathc + 1) * sizeof(*list)), *next = list;

	for (size_t i = 0; i < found.gl_pathc; i++)
		if (has_class(found.gl_pathv[i], class_code) &&
		    !pci_parse_address(basename(found.gl_pathv[i]), next->address, NULL) &&
		    (next->binding = pci_binding(next->address)))
			next++;
	globfree(&found);
	return list;
}
