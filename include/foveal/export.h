#ifndef FOVEAL_EXPORT_H
#define FOVEAL_EXPORT_H

#if !defined(_WIN32)
#define FOVEAL_API __attribute__((visibility("default")))
#elif defined(FOVEAL_BUILDING)
#define FOVEAL_API __attribute__((dllexport))
#else
#define FOVEAL_API
#endif

/* Shared between foveal's own libraries, and no part of the interface. */
#define FOVEAL_INTERNAL FOVEAL_API

#endif
