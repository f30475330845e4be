// Gives a call from a copy its original return address. These bytes are copied to the target and
// never run here.
//
// rdi says where the return address lies, and rsi where the list of objects starts. The address
// comes from the copy's unwind table, in which the row of a call holds that call's last byte.
// Only the flags, rax, rcx, rdx and rsi change.

.pushsection .rodata.dynopt_restore_caller, "a"
.globl dynopt_restore_caller
.hidden dynopt_restore_caller
dynopt_restore_caller:
    mov rax, [rdi]
    dec rax
.Lcaller_object:
    add rsi, {OBJECT_SIZE}                      // the first object is the wrappers' own
    cmp byte ptr [rsi], 0
    je .Lcaller_done
    cmp rax, [rsi + {START}]
    jb .Lcaller_object
    cmp rax, [rsi + {END}]
    jae .Lcaller_object

    mov rsi, [rsi + {TABLE}]                    // .eh_frame_hdr
    sub rax, rsi
    mov ecx, [rsi + 8]
.Lcaller_entry:
    dec ecx
    js .Lcaller_done
    movsxd rdx, dword ptr [rsi + 8 * rcx + 12]
    cmp rdx, rax
    jg .Lcaller_entry
    sub rax, rdx                                // how far the rows may advance
    movsxd rdx, dword ptr [rsi + 8 * rcx + 16]
    add rsi, rdx                                // the FDE
    mov edx, [rsi]
    lea rdx, [rsi + rdx + 4]
    mov [rsp - 8], rdx                          // its end
    add rsi, 17                                 // its rows
    xor ecx, ecx                                // the last byte of the call, in a call's row

.Lcaller_operation:
    cmp rsi, [rsp - 8]
    jae .Lcaller_found
    movzx edx, byte ptr [rsi]
    inc rsi
    cmp dl, 0x40                                // advance_loc
    jae .Lcaller_short_advance
    cmp dl, 0x04                                // advance_loc4
    je .Lcaller_long_advance
    cmp dl, 0x10                                // expression, val_expression
    jae .Lcaller_expression
    test dl, dl                                 // nop
    jz .Lcaller_operation
.Lcaller_number:                                // def_cfa_offset, same_value
    inc rsi
    test byte ptr [rsi - 1], 0x80
    jnz .Lcaller_number
    jmp .Lcaller_operation
.Lcaller_expression:
    cmp byte ptr [rsi + 2], 0x0e                // DW_OP_const8u
    jne .Lcaller_skip
    mov rcx, [rsi + 3]
.Lcaller_skip:
    movzx edx, byte ptr [rsi + 1]
    lea rsi, [rsi + rdx + 2]
    jmp .Lcaller_operation
.Lcaller_long_advance:
    mov edx, [rsi]
    add rsi, 4
    jmp .Lcaller_advance
.Lcaller_short_advance:
    and edx, 0x3f
.Lcaller_advance:
    sub rax, rdx
    jb .Lcaller_found
    xor ecx, ecx
    jmp .Lcaller_operation

.Lcaller_found:
    test rcx, rcx
    jz .Lcaller_done
    inc rcx
    mov [rdi], rcx
.Lcaller_done:
    ret
.org dynopt_restore_caller + {SIZE}, 0xcc
.popsection
