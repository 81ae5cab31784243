"""From a traced graph to one rank's Plan: simplify, fuse, schedule, project, plan memory."""
