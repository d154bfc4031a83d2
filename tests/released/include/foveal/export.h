#ifndef FOVEAL_EXPORT_H
#define FOVEAL_EXPORT_H

#define FOVEAL_API __attribute__((visibility("default")))

/* Shared between foveal's own libraries, and no part of the interface. */
#define FOVEAL_INTERNAL FOVEAL_API

#endif
