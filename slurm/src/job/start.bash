# shellcheck shell=bash disable=SC1090
# Keeps neap's sbatch, srun and the rest first on PATH in a job's bash scripts, whatever their profiles do to it.
# The braces keep these lines out of a trace from `set -x`.
{
    export SLURM_TASK_PID="${SLURM_TASK_PID:-$$}"

    # --get-user-env, which --export implies: a login's variables, under those that the job was given.
    if [[ -n ${NEAP_SLURM_LOGIN:-} ]]; then
        unset NEAP_SLURM_LOGIN
        if ! shopt -q login_shell; then
            _neap_given=$(export -n PATH BASH_ENV; export -p)
            eval "$("$BASH" -l -c '{ export -p; export -pf; } >&3' 3>&1 >/dev/null </dev/null)" || :
            eval "$_neap_given" || :
            unset _neap_given
        fi
    fi
} 2>/dev/null

if { [[ -r ${NEAP_SLURM_BASH_ENV:-} ]]; } 2>/dev/null; then
    . "$NEAP_SLURM_BASH_ENV"
fi

{
    if [[ -n ${NEAP_SLURM_COMMANDS:-} ]]; then
        # This runs whenever a sourced file ends, starting with this one.
        trap '{ [[ ${PATH:-}: == "$NEAP_SLURM_COMMANDS":* ]] || PATH=$NEAP_SLURM_COMMANDS:${PATH:-}; } 2>/dev/null' RETURN
        [[ ${PATH:-}: == "$NEAP_SLURM_COMMANDS":* ]] || PATH=$NEAP_SLURM_COMMANDS:${PATH:-}

        # For a script that assigns PATH itself. bash calls this in a child, which the command may replace.
        declare -F command_not_found_handle >/dev/null || command_not_found_handle() {
            if [[ -L ${NEAP_SLURM_COMMANDS:-}/$1 ]]; then
                exec "$NEAP_SLURM_COMMANDS/$1" "${@:2}"
            fi
            printf '%s: line %s: %s: command not found\n' "${BASH_SOURCE[1]:-$0}" "${BASH_LINENO[0]}" "$1" >&2
            return 127
        }
    fi
} 2>/dev/null
