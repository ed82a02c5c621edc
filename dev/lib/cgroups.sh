# The cluster lives in a cgroup of its own, which its cgroup namespace shows as the root. So the kubelet
# never meets the host's cgroups or another cluster's, and `down` can remove all that it made.
# shellcheck shell=bash

cgroup_v2() { [ "$(stat -f -c %T /sys/fs/cgroup)" = cgroup2fs ]; }

# Prints "CONTROLLERS MOUNTPOINT PATH" for each v1 hierarchy of this process.
v1_hierarchies() {
  local controllers path mountpoint
  while IFS=: read -r _ controllers path; do
    [ -n "$controllers" ] || continue
    mountpoint=$(findmnt -n -f -t cgroup -O "$controllers" -o TARGET) || continue
    echo "$controllers $mountpoint $path"
  done </proc/self/cgroup
}

# Makes the cgroup NAME and prints its folders.
make_cgroup() {
  local controllers mountpoint path group
  if cgroup_v2; then
    # Below the root, since a cgroup that holds processes cannot hand controllers to children.
    for controllers in cpu cpuset memory pids; do
      grep -qw $controllers /sys/fs/cgroup/cgroup.subtree_control ||
        echo +$controllers >/sys/fs/cgroup/cgroup.subtree_control || return
    done
    mkdir -p "/sys/fs/cgroup/$1/init" && echo "/sys/fs/cgroup/$1"
    return
  fi
  while read -r controllers mountpoint path; do
    [ -d "$mountpoint$path" ] || path=/ # In a container, the mount is already our own cgroup.
    group=$mountpoint${path%/}/$1
    mkdir -p "$group" && echo "$group" || return
    if [[ $controllers == *cpuset* ]]; then
      cat "$group/../cpuset.cpus" >"$group/cpuset.cpus" && cat "$group/../cpuset.mems" >"$group/cpuset.mems"
    fi
  done < <(v1_hierarchies)
}

# Replaces this shell with COMMAND, in a cgroup namespace whose root is the cgroups that FILE lists.
exec_in_cgroups() { # FILE COMMAND…
  local group
  while read -r group; do echo $BASHPID >"$group/cgroup.procs"; done <"$1"
  cgroup_v2 || exec unshare --cgroup "${@:2}"
  # The root must then be left, or it could not hand controllers to the pods' cgroups.
  # shellcheck disable=SC2016
  exec unshare --cgroup sh -c 'echo $$ >"$0/init/cgroup.procs" && exec "$@"' "$(cat "$1")" "${@:2}"
}

# In the new namespaces: replaces /sys, so that it shows our network and our cgroup as the root.
mount_cgroups() {
  local controllers hierarchies
  if cgroup_v2; then
    umount -R /sys/fs/cgroup
    mount -t sysfs sysfs /sys
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    read -r controllers </sys/fs/cgroup/cgroup.controllers
    echo "+${controllers// / +}" >/sys/fs/cgroup/cgroup.subtree_control
    return
  fi
  hierarchies=$(v1_hierarchies | cut -d' ' -f1)
  umount -R /sys/fs/cgroup
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controllers in $hierarchies; do
    mkdir "/sys/fs/cgroup/${controllers#name=}"
    mount -t cgroup -o "${controllers/name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
    if [[ $controllers == *,* ]]; then
      for one in ${controllers//,/ }; do ln -s "$controllers" "/sys/fs/cgroup/$one"; done
    fi
  done
}

# Removes the cgroups whose folders FILE lists. The kernel keeps one busy a moment after its last process.
remove_cgroups() {
  local group
  while read -r group; do
    for _ in $(seq 50); do
      [ -d "$group" ] || break
      find "$group" -depth -type d -delete 2>/dev/null || sleep 0.2
    done
  done <"$1"
}
