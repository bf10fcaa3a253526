# Sourced by the scripts that start ranks on other machines.

# The names of the variables that those ranks get: all but what describes this machine, this login
# or this process's own place in a job.
carried_variables() {
    local name
    for name in $(compgen -e); do
        case $name in
            HOST | HOSTNAME | HOSTTYPE | MACHTYPE | TMPDIR | NVIDIA_VISIBLE_DEVICES | NCCL_HOSTID) ;;
            HOME | USER | LOGNAME | UID | EUID | MAIL | SHELL) ;;
            PWD | OLDPWD | PPID | SHLVL | _ | SHELLOPTS | BASHOPTS) ;;
            TERM | DISPLAY | XAUTHORITY | TMUX* | STY | SSH_* | KRB5CCNAME | DBUS_*) ;;
            XDG_RUNTIME_DIR | XDG_SESSION_*) ;;
            RANK | WORLD_SIZE | NODE_RANK | GROUP_RANK | LOCAL_RANK | LOCAL_WORLD_SIZE | LOCAL_SIZE) ;;
            SLURM_CONF) echo "$name" ;;
            SLURM_* | SLURMD_* | PBS_* | LSB_* | PMI_* | PMIX_RANK | OMPI_COMM_*) ;;
            *) echo "$name" ;;
        esac
    done
}
