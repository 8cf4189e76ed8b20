/* What the files of lib/env share. */
#pragma once

#include <penstock/env.h>

void env_allow_huge_pages(bool allowed);
