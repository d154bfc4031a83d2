#ifndef FOVEAL_EXPORT_H
#define FOVEAL_EXPORT_H

#define FOVEAL_API __attribute__((visibility("default")))

#endif
