/* The VFIO container, which every device of this process shares. */
#pragma once

#include <penstock/util.h>

/* An IOMMU group: the devices that the hardware cannot tell apart. */
struct vfio_group;

/* Opens the group and puts it in the container, unless another of its devices has. */
int vfio_group_get(unsigned number, struct vfio_group **group, struct error *err);
void vfio_group_put(struct vfio_group *group);
int vfio_group_fd(const struct vfio_group *group);
