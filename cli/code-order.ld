/* The kernel maps code 64 KiB at a time, so a service's memory and a command's start go by how scattered its code is. */
SECTIONS {
    .text.grouped : {
        /* Small, and called from everywhere. */
        *(.text.*drop_in_place* .text.*drop_slow* .text.*core..ops..drop..Drop* .text.*raw_vec*)
        *(.text.*4core3fmt* .text.*core..fmt..* .text.*4core3ops8function*)
        *(.text.*tokio*)
        *(.text.*async_nats*)
        *(.text.*neap_agent*)
        *(.text.*clap_builder*)
        *(.text.*toml*)
        /* Large, and of no use to an agent. */
        *(.text.*schemars*)
        *(.text.*4core5slice4sort*)
        *(.text.*neap_scheduler*)
        *(.text.*neap_coordinator* .text.*axum*)
        *(.text.*neap_gateway*)
        *(.text.*neap_import*)
        *(.text.*neap_slurm*)
    }
} INSERT BEFORE .text;
